// With two checkpoints of one name open, nothing may reach the wrong one or happen unasked.
import assert from "node:assert/strict";
import { mkdirSync, readFileSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { before } from "node:test";
import { eventually } from "./support/editor.mjs";
import { editor, gone, graftd, region, shows, test, torch, workspace } from "./support/window.mjs";
import { GRAFTD, Workspace } from "./support/workspace.mjs";

const [A, B] = ["a/last.pt", "b/last.pt"];

const said = (text) => shows(editor.page.locator(".statusbar-item"), text);
const unsaved = async () => [
  (await graftd(A, "status")).unsaved,
  (await graftd(B, "status")).unsaved,
];
const stored = (file, key) => torch(`print(repr(torch.load("${file}")["${key}"]))`);
const clickPage = () => editor.view.locator("h1").click();

/** Leaves B's summary on screen, and A's row as the one that was clicked last. */
async function showBAndClickA() {
  await editor.menu(B, "Inspect");
  await shows(editor.view.locator("h1"), B);
  await editor.focus(A);
}

before(async () => {
  editor.server.configure("User", { "workbench.colorTheme": "Light Modern" });
  editor.server.configure("Machine", { "graftd.path": GRAFTD });
  await torch(`import os
for run in "ab":
    os.mkdir(run)
    torch.save({"epoch": 1, f"lr_{run}": 0.1, f"gain_{run}": torch.ones(3, 4)}, f"{run}/last.pt")`);
  await graftd(A, "set", "epoch", "2");
  await graftd(B, "set", "epoch", "3");
  await graftd(B, "set", "epoch", "4");
  process.kill((await graftd("daemon", "status")).pid, "SIGKILL");
  await editor.start();
});

test("edits that wait for recovery are listed, and a click opens them", async () => {
  await editor.page.getByRole("tab", { name: /^Checkpoints/ }).click();
  await shows(editor.row(A), "1 edit to recover");
  await shows(editor.row(B), "2 edits to recover");
  await editor.row(A).click();
  await editor.notification(`${A}: recovered`).locator(".codicon-info").waitFor();
  await shows(region("Unsaved edits"), "set /epoch 2");
  await shows(editor.row(A), "1 unsaved edit");
  await editor.screenshot("waiting light");
  await editor.row(B).click();
  await shows(region("Unsaved edits"), "set /epoch 4");
  await gone(editor.tree.getByText("to recover"));
  await editor.dismissNotifications();
});

test("keys on a page act on its checkpoint, whichever row was clicked last", async () => {
  await showBAndClickA();
  await clickPage();
  await shows(editor.statusBar, B);
  await editor.press("Control+z");
  await editor.confirm(`${B}: Undo Anyway?`, "Undo Anyway");
  await said(`${B}: undo`);
  assert.deepEqual(await unsaved(), [1, 1]);
  await editor.press("Control+Shift+z");
  await editor.confirm(`${B}: Redo Anyway?`, "Redo Anyway");
  await said(`${B}: redo`);
  await editor.press("Control+s");
  await said(`Saved ${B}`);
  assert.deepEqual([await stored(A, "epoch"), await stored(B, "epoch")], ["1", "4"]);
  for (const [key, title] of [
    ["Control+f", `Find in ${B}`],
    ["Control+Shift+s", `Save ${B} As`],
  ]) {
    await clickPage();
    await editor.press(key);
    await editor.dismiss(title);
  }
});

test("so does the palette", async () => {
  await graftd(B, "set", "epoch", "5");
  await showBAndClickA();
  await clickPage();
  for (const [command, title] of [
    ["Export as a Hugging Face Folder...", `Export / of ${B}`],
    ["Compare With...", `Compare ${B}`],
  ]) {
    await editor.command(`graftd: ${command}`);
    await editor.dismiss(title);
  }
  await editor.command("graftd: Close Checkpoint");
  await editor.confirm(`${B}: Drop the Edits?`, "Cancel");
  await editor.command("graftd: Reload from Disk");
  await said(`Reloaded ${B}`);
  await editor.command("graftd: Revert to the Saved File");
  await editor.confirm(`${B}: Revert Anyway?`, "Revert Anyway");
  await said(`${B}: undo`);
  assert.deepEqual(await unsaved(), [1, 0]);
});

test("the palette edits the node on the page, not the selected one", async () => {
  await editor.expand(A, B);
  await editor.focus("gain_b");
  await editor.focus(A);
  await clickPage();
  await editor.command("graftd: Delete");
  await said(`Deleted 1 node from ${B}`);
  assert.deepEqual(await workspace.names(B, "/"), ["epoch", "lr_b"]);
  await editor.command("graftd: Undo");
  await editor.view.getByLabel("row", { exact: true }).waitFor();
  assert.deepEqual(await unsaved(), [1, 0]);
});

test("Ctrl-Z in a page's text box undoes the typing", async () => {
  const box = editor.view.getByLabel("row", { exact: true });
  await box.click();
  await editor.press("End", "1", "Control+z");
  await eventually(async () => assert.equal(await box.inputValue(), "0"));
});

test("when the tree and the page show different checkpoints, it asks", async () => {
  await graftd(B, "set", "epoch", "6");
  await showBAndClickA();
  await editor.page.locator(".sidebar").getByRole("button", { name: /^Undo/ }).click();
  await editor.dismiss("Which checkpoint?");
  await editor.command("graftd: Redo");
  await editor.dismiss("Which checkpoint?");
  await editor.focus(A);
  await editor.press("Control+s");
  await editor.asks("Which checkpoint?");
  await editor.screenshot("which light");
  await editor.press("Enter");
  await said(`Saved ${A}`);
  assert.deepEqual([await stored(A, "epoch"), await stored(B, "epoch")], ["2", "4"]);
});

test("so does a page that compares two open checkpoints", async () => {
  await editor.menu(A, "Compare With...");
  await editor.pick(`Compare ${A}`, B);
  await shows(editor.view.locator("h1"), `Differences in ${A}`);
  await clickPage();
  await editor.press("Control+s");
  await editor.pick("Which checkpoint?", B);
  await said(`Saved ${B}`);
  assert.equal(await stored(B, "epoch"), "6");
  await shows(region("Other values"), "6 → 2");
});

test("Set Value asks before it changes a type", async () => {
  await editor.expand(A);
  await editor.menu("lr_a", "Set Value...");
  await editor.answer("Set Value", "1e-4x");
  await shows(editor.page.locator(".monaco-dialog-box"), /float.*str/);
  await editor.screenshot("type light");
  assert.deepEqual(await unsaved(), [0, 0]);
  await editor.confirm(A, "Correct It");
  await editor.asks("Set Value");
  assert.equal(await editor.input.inputValue(), "1e-4x");
  await editor.answer("Set Value", "2");
  await shows(editor.row("lr_a"), "2.0");
  await editor.menu("lr_a", "Set Value...");
  await editor.answer("Set Value", "auto");
  await editor.confirm(A, "Set Anyway");
  await shows(editor.row("lr_a"), "auto");
});

test("the file dialog's consent to overwrite does not force a save", async () => {
  const file = join(workspace.folder, "a/best.pt");
  await graftd(A, "export", "/", file);
  const before = readFileSync(file);
  await editor.menu(A, "Save As...");
  await editor.pick(`Save ${A} As`, "best.pt");
  await shows(editor.page.locator(".quick-input-widget"), "already exists");
  await editor.page.locator(".quick-input-widget").getByRole("button", { name: "OK" }).click();
  await editor.confirm("already exists", "Cancel");
  assert.deepEqual(readFileSync(file), before);
});

test("a file that another daemon saved is overwritten only by consent", async () => {
  const other = new Workspace();
  try {
    await other.graftd(join(workspace.folder, A), "set", "epoch", "77");
    await other.graftd(join(workspace.folder, A), "save");
  } finally {
    await other.remove();
  }
  await editor.menu(A, "Save");
  await editor.confirm(`${A}: The file has changed on disk`, "Cancel");
  assert.equal(await stored(A, "epoch"), "77");
  await editor.menu(A, "Save");
  await editor.confirm("changed on disk", "Overwrite");
  await said(`Saved ${A}`);
  assert.deepEqual([await stored(A, "epoch"), await stored(A, "lr_a")], ["2", "'auto'"]);
  await editor.dismissNotifications();
});

test("a refusal gives every reason, and the forced save warns of them", async () => {
  const snapshot = join(workspace.folder, "models--org--net/snapshots/abc");
  const shard = join(snapshot, "shard-1.safetensors");
  mkdirSync(snapshot, { recursive: true });
  await graftd(B, "export", "/", shard, "--lossy", "--force");
  const index = { metadata: {}, weight_map: { gain_b: "shard-1.safetensors" } };
  writeFileSync(join(snapshot, "model.safetensors.index.json"), JSON.stringify(index));
  const before = readFileSync(shard);
  await graftd(shard, "mv", "gain_b", "scale");
  await editor.menu("shard-1.safetensors", "Save");
  await shows(editor.page.locator(".monaco-dialog-box"), /Hugging Face cache.*part of the model/);
  await editor.screenshot("refusal light");
  await editor.confirm("shard-1.safetensors: Overwrite?", "Cancel");
  assert.deepEqual(readFileSync(shard), before);
  await editor.menu("shard-1.safetensors", "Save");
  await editor.confirm("Hugging Face cache", "Overwrite");
  await editor.notification("Hugging Face cache").locator(".codicon-warning").waitFor();
  assert.notDeepEqual(readFileSync(shard), before);
});
