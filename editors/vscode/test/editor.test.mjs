// One VS Code window and one daemon, used from start to end as a person would. The order matters.
import assert from "node:assert/strict";
import { copyFileSync, existsSync } from "node:fs";
import { join } from "node:path";
import { before } from "node:test";
import { fileURLToPath } from "node:url";
import { eventually } from "./support/editor.mjs";
import {
  editor,
  figure,
  gone,
  graftd,
  MARKUP,
  region,
  rowIs,
  shows,
  test,
  torch,
  workspace,
} from "./support/window.mjs";
import { GRAFTD } from "./support/workspace.mjs";

const holds = (path, names) =>
  eventually(async () => assert.deepEqual(await workspace.names("train.pt", path), names));
const chosenCell = () => editor.view.locator(".grid .chosen");

before(async () => {
  editor.server.configure("User", { "workbench.colorTheme": "Light Modern" });
  editor.server.configure("Machine", { "graftd.path": join(workspace.root, "absent") });
  await workspace.python(fileURLToPath(new URL("support/samples.py", import.meta.url)));
  await editor.start();
});

test("without graftd it says what to do, and connects once the path is set", async () => {
  await editor.page.getByRole("tab", { name: /^Checkpoints/ }).click();
  await editor.notification("set graftd.path").waitFor();
  await editor.page.getByText("graftd was not found").waitFor();
  await editor.page.locator(".sidebar").getByRole("button", { name: "Set Path" }).click();
  await editor.answer("Set the Path of graftd", GRAFTD);
  await editor.page.getByText("No checkpoint is open").waitFor();
  await editor.dismissNotifications();
});

test("a checkpoint opened from the Explorer is summarised and revealed", async () => {
  await editor.openFromExplorer("train.pt");
  const { parameters } = await graftd("train.pt", "parameters");
  await shows(figure("parameters"), parameters.toLocaleString("en-US"));
  await shows(editor.row("epoch"), "12");
  await editor.expand("model", "attention");
  await shows(editor.row("weight"), "float32 [48, 96] · 18.4 KB · cpu");
});

test("an edit from the command line appears, and the expansion and selection follow it", async () => {
  await editor.row("weight").click();
  await graftd("train.pt", "mv", "model/attention", "model/attn");
  await rowIs("attn", "[aria-expanded=true][aria-label*=unsaved]");
  await rowIs("weight", "[aria-selected=true]");
  await shows(editor.view.locator("h1"), "/model/attn/weight");
  await shows(editor.statusBar, "1 unsaved edit");
});

test("F2 renames the focused row, and the command line sees it", async () => {
  await editor.focus("weight");
  await editor.press("ArrowDown", "ArrowDown", "F2");
  await editor.asks("Rename");
  await editor.input.fill("stem");
  await editor.page.getByText("stem already exists here").waitFor();
  await editor.answer("Rename", "classifier");
  await holds("model", ["attn", "blocks", "classifier", "stem"]);
  await editor.row("classifier").waitFor();
});

test("a tensor shows the statistics and values that torch computes", async () => {
  await editor.row("weight").click();
  const code =
    "w = torch.load('train.pt')['model']['attention.weight'].double()\nprint(w.min().item(), w.max().item(), w.std(correction=0).item(), w[0, 0].item(), w[12, 8].item())";
  const [min, max, std, first, later] = (await torch(code)).split(" ").map(Number);
  for (const [label, value] of Object.entries({ min, max, "std \\(population": std }))
    await shows(figure(label), value.toPrecision(4));
  await editor.view.getByRole("img", { name: /^Histogram/ }).waitFor();
  await editor.view.getByRole("img", { name: "Heatmap, 48 × 96" }).waitFor();
  assert.equal(Number(await chosenCell().getAttribute("title")), first);
  await editor.screenshot("tensor light");
  await editor.view.getByRole("button", { name: "Next columns" }).click();
  await editor.view.locator(".grid").press("PageDown");
  await eventually(async () =>
    assert.equal(Number(await chosenCell().getAttribute("title")), later),
  );
});

test("it follows the theme", async () => {
  await editor.row("bias").click();
  await shows(editor.view.locator("h1"), "bias");
  await editor.row("weight").click();
  const colour = () =>
    editor.view.evaluate((main) => main.ownerDocument.defaultView.getComputedStyle(main).color);
  const light = await colour();
  await editor.command("Preferences: Toggle between Light/Dark Themes");
  await eventually(async () => assert.notEqual(await colour(), light));
  await editor.view.getByRole("img", { name: "Heatmap, 48 × 96" }).waitFor();
  await editor.screenshot("tensor dark");
  await editor.statusBar.click();
  await shows(region("Unsaved edits"), "mv /model/head /model/classifier");
  await editor.screenshot("summary dark");
});

test("when the daemon is killed, it reconnects and the edits are back", async () => {
  const { pid } = await graftd("daemon", "status");
  const seen = await editor.statusBar.evaluateHandle((item) => {
    const texts = [];
    const { MutationObserver } = item.ownerDocument.defaultView;
    const changes = { subtree: true, childList: true, characterData: true };
    new MutationObserver(() => texts.push(item.textContent)).observe(item, changes);
    return texts;
  });
  process.kill(pid, "SIGKILL");
  await editor.notification("recovered 2 unsaved edits").waitFor();
  assert.notEqual((await graftd("daemon", "status")).pid, pid);
  await editor.statusBar.filter({ hasNotText: "not connected" }).waitFor();
  assert.doesNotMatch((await seen.jsonValue()).join("\n"), /not connected.*other client/);
  await editor.row("classifier").waitFor();
  await editor.row("weight").waitFor();
  await editor.dismissNotifications();
});

test("it saves a file that torch loads", async () => {
  await editor.focus("weight");
  await editor.press("Control+s");
  await editor.statusBar.filter({ hasNotText: "unsaved" }).waitFor();
  const code = `new, old = (torch.load(name, weights_only=True)["model"] for name in ("train.pt", "diverged.pt"))
print(torch.equal(new["attn.weight"], old["attention.weight"]), torch.equal(new["classifier.weight"], old["head.weight"]), "head.weight" in new)`;
  assert.equal(await torch(code), "True True False");
  await gone(editor.tree.locator("[aria-label*=unsaved]").first());
});

test("several rows are deleted in one step, which undo and redo follow", async () => {
  await editor.focus("epoch");
  await editor.row("loss").click({ modifiers: ["Control"] });
  await editor.press("Delete");
  await holds("/", ["model", "optimizer"]);
  await gone(editor.row("epoch"));
  await editor.isFocused("model");
  await editor.press("Control+z");
  await editor.row("epoch").waitFor();
  await editor.press("Control+Shift+z");
  await gone(editor.row("epoch"));
  await editor.press("Control+z");
  await holds("/", ["epoch", "loss", "model", "optimizer"]);
  await editor.row("loss").waitFor();
});

test("undoing another author's edit asks first", async () => {
  await graftd("train.pt", "rm", "loss");
  await gone(editor.row("loss"));
  await editor.focus("epoch");
  await editor.press("Control+z");
  await editor.confirm("was made by terminal", "Undo Anyway");
  await editor.row("loss").waitFor();
});

test("rows are dragged, copied, pasted and set, and a typed name is literal", async () => {
  await editor.row("loss").dragTo(editor.row("attn"));
  await holds("model/attn", ["bias", "loss", "weight"]);
  await rowIs("loss", "[aria-level='4']");
  await editor.focus("epoch");
  await editor.press("Control+c");
  await editor.menu("attn", "Paste");
  await holds("model/attn", ["bias", "epoch", "loss", "weight"]);
  await editor.row("epoch").nth(1).waitFor();
  await editor.menu("loss", "Rename...");
  await editor.answer("Rename", "l* {a,b}/[0]");
  await holds("model/attn", ["bias", "epoch", "l* {a,b}/[0]", "weight"]);
  await editor.row("l* {a,b}/[0]").waitFor();
  await editor.menu("epoch", "Set Value...");
  await editor.answer("Set Value", "99");
  await shows(editor.row("epoch"), "99");
  await editor.menu("l* {a,b}/[0]", "Copy Path");
  await eventually(async () => {
    const path = await editor.page.evaluate("navigator.clipboard.readText()");
    assert.equal((await graftd("train.pt", "cat", path)).nodes[0].value, 0.4172);
  });
  await editor.menu("train.pt", "Revert to the Saved File");
  await holds("model/attn", ["bias", "weight"]);
  await rowIs("loss", "[aria-level='2']");
  await editor.statusBar.filter({ hasNotText: "unsaved" }).waitFor();
});

test("several rows move into a new directory, and a layer goes without leaving a gap", async () => {
  await editor.focus("epoch");
  await editor.row("loss").click({ modifiers: ["Control"] });
  await editor.menu("loss", "Move To...");
  await editor.answer("Move To", "run/notes");
  await holds("run/notes", ["epoch", "loss"]);
  await rowIs("epoch", "[aria-level='4'][aria-selected=true]");
  await editor.expand("blocks");
  await editor.menu("0", "Delete and Renumber");
  await holds("model/blocks", ["0", "1"]);
  await gone(editor.row("2"));
  await editor.isFocused("0");
  await editor.menu("train.pt", "Revert to the Saved File");
  await editor.statusBar.filter({ hasNotText: "unsaved" }).waitFor();
  await gone(editor.row("run"));
});

test("it is checked, and compared with another file", async () => {
  await editor.menu("train.pt", "Check Health");
  await shows(editor.view, "No damage");
  await graftd("train.pt", "set", "model/stem/bias", "nan");
  await shows(region("Findings"), "16 NaN");
  await editor.screenshot("health dark");
  await editor.menu("train.pt", "Compare With...");
  await editor.pick("Compare train.pt", "A file...");
  await editor.answerWithFile("Compare With", "diverged.pt");
  for (const text of ["was /model/attention/weight", "13 → 12", "16 new NaN"])
    await shows(editor.view.locator("td"), text);
  await editor.screenshot("differences dark");
  await graftd("train.pt", "undo");
  await editor.statusBar.filter({ hasNotText: "unsaved" }).waitFor();
});

test("a click that hides a report leaves the keyboard in the tree", async () => {
  await editor.row("epoch").click();
  await shows(editor.view.locator("pre"), "12");
  await editor.press("F2");
  await editor.dismiss("Rename");
});

test("a subtree is exported, and loaded to a device", async () => {
  await editor.menu("attn", "Export...");
  await editor.pick("Export /model/attn", "bfloat16");
  await editor.answerWithFile("Export from train.pt To", "part.pt", "attn.safetensors");
  await eventually(() => assert.ok(existsSync(join(workspace.folder, "part.pt"))));
  assert.equal(
    await torch("p = torch.load('part.pt')\nprint(*sorted(p), p['bias'].dtype)"),
    "bias weight torch.bfloat16",
  );
  await editor.menu("attn", "Load to a Device...");
  await editor.answer("Load", "cpu");
  await shows(editor.row("weight"), "resident on cpu");
  await editor.menu("attn", "Unload");
  await editor.row("weight").filter({ hasNotText: "resident" }).waitFor();
});

test("an edit that waits for a script's batch can be cancelled", async () => {
  const holder = await workspace.holdBatch("train.pt");
  try {
    await editor.focus("epoch");
    await editor.press("Delete");
    const cancel = editor.page
      .locator(".notification-toast")
      .getByRole("button", { name: "Cancel" });
    await cancel.waitFor();
    await editor.expand("stem");
    await shows(editor.row("weight"), "[16, 3, 7, 7]");
    await Promise.all([editor.page.getByText("Cancelled").waitFor(), cancel.click()]);
  } finally {
    holder.kill();
  }
  await graftd("train.pt", "set", "loss", "1");
  await holds("/", ["epoch", "loss", "model", "optimizer"]);
  await rowIs("loss", "[aria-label*=unsaved]");
  await graftd("train.pt", "undo");
  await shows(editor.row("loss"), "0.4172");
});

test("the shell joins the session", async () => {
  await editor.command("graftd: Open Shell");
  await shows(editor.page.locator(".xterm-rows"), "train.pt:/>");
  await shows(editor.statusBar, "1 other client");
  await editor.page.locator(".xterm-helper-textarea").pressSequentially("exit\n");
  await editor.statusBar.filter({ hasNotText: "other client" }).waitFor();
  await editor.page.locator(".xterm-rows").waitFor({ state: "hidden" });
});

test("save as asks before it drops values, and moves to the new file", async () => {
  await editor.focus("loss");
  await editor.menu("loss", "Move To...");
  await editor.answer("Move To", "run");
  await rowIs("loss", "[aria-level='3'][aria-selected=true]");
  await editor.press("Control+Shift+s");
  await editor.answerWithFile("Save train.pt As", "copy.safetensors", "train.pt");
  await editor.confirm("epoch", "Leave Them Out");
  await gone(editor.row("run"));
  await rowIs("copy.safetensors", "[aria-selected=true]");
  await shows(editor.statusBar, "copy.safetensors");
  await shows(editor.view.locator("h1"), "copy.safetensors");
  await editor.isFocused("copy.safetensors");
  const code =
    "from safetensors.torch import load_file\nprint(load_file('copy.safetensors')['model.attn.weight'].shape)";
  assert.equal(await torch(code), "torch.Size([48, 96])");
  await editor.command("graftd: Close Checkpoint");
  await gone(editor.row("copy.safetensors"));
  await editor.dismissNotifications();
  await graftd("train.pt", "close");
});

test("when a trainer overwrites the file, saving offers to replay the edits on it", async () => {
  const write = (source) =>
    copyFileSync(join(workspace.folder, source), join(workspace.folder, "last.pt"));
  write("train.pt");
  await graftd("last.pt", "rm", "loss");
  await editor.menu("last.pt", "Inspect");
  await shows(region("Unsaved edits"), "rm /loss");
  write("diverged.pt");
  await editor.view.getByRole("button", { name: "Reload" }).waitFor();
  await editor.view.getByRole("button", { name: "Save" }).click();
  await editor.confirm("changed on disk", "Reload");
  await shows(editor.view.getByRole("row", { name: /^epoch/ }), "13");
  assert.deepEqual(await workspace.names("last.pt", "/"), ["epoch", "model", "optimizer"]);
  await graftd("last.pt", "close", "-f");
  await gone(editor.row("last.pt"));
  await editor.dismissNotifications();
});

test("markup in a file stays text", async () => {
  await editor.openFromExplorer("odd.pt");
  await editor.view.getByRole("link", { name: MARKUP }).click();
  await shows(editor.view.locator("pre"), MARKUP);
  assert.equal(await editor.view.locator("img").count(), 0);
  const tooltip = editor.page.locator(".monaco-hover", { hasText: "onerror" });
  // A redraw of the tree takes a tooltip away.
  const markup = await eventually(async () => {
    await editor.page.mouse.move(0, 0);
    await editor.row(MARKUP).hover();
    return tooltip.innerHTML({ timeout: 4000 });
  });
  assert.doesNotMatch(markup, /<a |<img|codicon-bug/);
  await editor.menu(MARKUP, "Rename...");
  const prompt = editor.page.locator(".quick-input-message", { hasText: "onerror" });
  await prompt.waitFor();
  assert.equal(await prompt.locator("a, img").count(), 0);
  await editor.press("Escape");
  await editor.dismissNotifications();
});

test("the slice picker, odd tensors, and a copy to another checkpoint", async () => {
  await editor.row("counting").click();
  await editor.view.getByLabel("this slice only").check();
  for (const [label, index] of [
    ["axis 0", "1"],
    ["axis 1", "2"],
    ["row", "999"],
  ]) {
    await editor.view.getByLabel(label, { exact: true }).fill(index);
    await editor.press("Enter");
  }
  await shows(chosenCell(), String(((1 * 3 + 2) * 40 + 39) * 20));
  await shows(editor.view.locator(".grid tbody th").first(), /^36$/);
  await editor.view.locator(".grid").press("ArrowRight");
  await shows(editor.view.getByRole("status"), "[1, 2, 39, 1] = 4781");
  await graftd("odd.pt", "set", "counting", "7");
  await shows(editor.view.getByRole("status"), "[1, 2, 39, 1] = 7");
  await editor.press("ArrowUp");
  await shows(editor.view.getByRole("status"), "[1, 2, 38, 1] = 7");
  await graftd("odd.pt", "undo");
  await shows(chosenCell(), "4761");
  await editor.view
    .getByRole("img", { name: "Heatmap, 40 × 20" })
    .click({ position: { x: 1, y: 1 } });
  await shows(chosenCell(), "4000");
  await editor.screenshot("slice dark");
  await editor.row("scalar").click();
  await shows(chosenCell(), "4611686018427387905");
  await editor.row("spoilt").click();
  await shows(editor.view.locator(".grid tbody"), "1NaN-Inf3");
  await shows(figure("NaN"), /^1$/);
  await editor.row("kernel").click();
  await shows(figure("max"), /^1$/);
  await editor.row("zeros").click();
  const opacity = (canvas) => canvas.getContext("2d").getImageData(0, 0, 1, 1).data[3];
  assert.equal(await editor.view.getByRole("img", { name: "Heatmap, 2 × 2" }).evaluate(opacity), 0);
  await editor.row("empty").click();
  await shows(editor.view, "It has no elements");
  await graftd("diverged.pt", "ls");
  await editor.row("diverged.pt").waitFor();
  await editor.menu("spoilt", "Copy");
  await editor.menu("diverged.pt", "Paste");
  await eventually(async () =>
    assert.ok((await workspace.names("diverged.pt", "/")).includes("spoilt")),
  );
  await graftd("diverged.pt", "close", "-f");
  await graftd("odd.pt", "close");
});

test("the codes of a quantized weight show as the weight", async () => {
  await editor.openFromExplorer("awq.safetensors");
  await editor.page.getByRole("tab", { name: /^Checkpoints/ }).click();
  await editor.expand("proj");
  await editor.row("qweight").click();
  await shows(editor.view, "decoded from awq-int4");
  await shows(figure("max"), /^1$/);
  await editor.view.getByRole("img", { name: "Heatmap, 8 × 16" }).waitFor();
  await editor.screenshot("quantized");
  await graftd("awq.safetensors", "close");
});

test("checkpoints of one name are told apart by their folders", async () => {
  await graftd("base/model.safetensors", "ls");
  await editor.row("model.safetensors").waitFor();
  await graftd("tuned/model.safetensors", "ls");
  await editor.row("base/model.safetensors").waitFor();
  await editor.expand("tuned/model.safetensors");
  await editor.focus("gain");
  await shows(editor.view.locator("header"), "tuned/model.safetensors");
  await shows(editor.statusBar, "tuned/model.safetensors");
  for (const folder of ["base", "tuned"]) await graftd(`${folder}/model.safetensors`, "close");
  await gone(editor.row("gain"));
});

test("a model folder is compared with another, and saved under a name of its own", async () => {
  await graftd("tuned", "ls");
  await editor.menu("tuned", "Compare With...");
  await editor.pick("Compare tuned", "A model folder...");
  await editor.answerWithFolder("Compare With", "base");
  await shows(region("Tensors").getByTitle("4 of 4 differ"), "all");
  await editor.menu("tuned", "Save as a Hugging Face Folder...");
  await editor.answerWithFile("Save tuned As", "kept", "tuned-copy");
  await editor.isFocused("kept");
  assert.ok(existsSync(join(workspace.folder, "kept/config.json")));
  for (const folder of ["tuned", "kept"]) await graftd(folder, "close");
  await gone(editor.row("kept"));
});

test("a graph's node links to its inputs and consumers", async () => {
  await editor.openFromExplorer("net.onnx");
  await editor.row("project").click();
  const follow = (place, name) => region(place).getByRole("link", { name }).click();
  await follow("Consumers", "/activate");
  await shows(region("Attributes"), "0.25");
  await editor.screenshot("node dark");
  await follow("Inputs", "/project");
  await follow("Inputs", "/kernel");
  await shows(figure("max"), /^4$/);
  await graftd("net.onnx", "close");
});

test("a session from a terminal is listed, and 100,000 entries come a page at a time", async () => {
  await graftd("wide.pkl", "ls");
  await editor.expand("wide.pkl", "rows");
  assert.equal(await editor.row("row0").getAttribute("aria-setsize"), "201");
  await editor.focus("row0");
  await editor.press("End");
  await shows(editor.row("Show 200 more"), "99,800 not shown");
  await editor.press("Enter");
  await editor.isFocused("row200");
  await editor.press("Control+f");
  await editor.asks("Find in wide.pkl");
  await editor.input.fill("rows/row9999?");
  await editor.asks("10 nodes");
  await editor.input.fill("/rows/row99999");
  await editor.asks("1 node");
  await editor.page.locator(".quick-input-list").getByText("/rows/row99999").click();
  await rowIs("row99999", "[aria-selected=true]");
  await shows(editor.view.locator("pre"), "99999");
});

test("a damaged file shows the daemon's message", async () => {
  const { stderr } = await graftd("broken.pt", "ls").catch((error) => error);
  await editor.openFromExplorer("broken.pt");
  const shown = await editor.view.getByRole("alert").textContent();
  assert.ok(shown.length > 20 && stderr.includes(shown), `${shown} is not ${stderr}`);
  await editor.command("graftd: Open Checkpoint");
  await editor.answerWithFile("Open Checkpoint", "broken.pt");
  await editor.notification(shown).locator(".notification-list-item.expanded").waitFor();
  await editor.dismissNotifications();
});

test("a daemon that is told to stop stays stopped, and the next one is found", async () => {
  await editor.page.getByRole("tab", { name: /^Checkpoints/ }).click();
  await graftd("daemon", "stop");
  await editor.page.getByText("daemon has been stopped").waitFor();
  assert.equal((await graftd("daemon", "status")).pid, null);
  await graftd("odd.pt", "ls");
  await editor.row("odd.pt").waitFor();
});
