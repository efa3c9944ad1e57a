// The pages that answer a question: what is large, what changed, and what went wrong.
import assert from "node:assert/strict";
import { renameSync } from "node:fs";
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
  shows,
  test,
  workspace,
} from "./support/window.mjs";
import { GRAFTD } from "./support/workspace.mjs";

const MOST_CHANGED = "/model/layers/10/mlp/up_proj/weight";

const press = (name) => editor.view.getByRole("button", { name }).first().click();
const follow = (place, name) => region(place).getByRole("link", { name }).first().click();
const titled = (text) => shows(editor.view.locator("h1"), text);
const valueIs = (text) => shows(editor.view.getByRole("status"), text);
const rows = (place) => region(place).locator("tbody tr");
const goBack = () => editor.frame.locator("nav .back").click();
const hasNoMarkup = async () => assert.equal(await editor.view.locator("img").count(), 0);

before(async () => {
  editor.server.configure("User", { "workbench.colorTheme": "Light Modern" });
  editor.server.configure("Machine", { "graftd.path": GRAFTD });
  await workspace.python(
    fileURLToPath(new URL("support/report_samples.py", import.meta.url)),
    MARKUP,
  );
  await Promise.all([graftd("tuned", "ls"), editor.start()]);
  await editor.page.getByRole("tab", { name: /^Checkpoints/ }).click();
});

test("a summary goes down to where the sizes differ, largest first", async () => {
  await editor.menu("tuned", "Inspect");
  await shows(rows("Contents").first(), "model/layers");
  await shows(rows("Contents").last(), "model/norm");
});

test("a comparison ranks, sorts and maps the changes", async () => {
  await press("Compare");
  await editor.pick("Compare tuned", "A model folder...");
  await editor.answerWithFolder("Compare With", "base");
  await shows(rows("Tensors").first(), `${MOST_CHANGED}0.5000`);
  await shows(rows("Tensors").nth(2), "0.0100");
  await shows(region("Other values"), "100.0 → 200.0");
  assert.equal(
    await rows("Tensors").first().locator(".share span").getAttribute("style"),
    "width: 100%;",
  );
  await editor.screenshot("comparison light");
  for (const heading of ["largest", "1 − cosine"]) {
    await press(heading);
    await shows(rows("Tensors").first(), "embed_tokens");
  }
  await press("path");
  await press("path");
  await shows(rows("Tensors").nth(1), "/layers/11/");
  await region("Layer map").getByTitle(`${MOST_CHANGED}: 0.5000`).click();
  await titled(MOST_CHANGED);
  await goBack();
  await shows(rows("Tensors").first(), "/model/norm");
  await editor.frame.getByLabel("Find on this page").fill("layers.10 up");
  await shows(region("Tensors"), "1 of 110 found");
});

test("a directory is compared with another file, and with another directory", async () => {
  await editor.menu("10", "Compare With...");
  await editor.pick("Compare /model/layers/10", "A model folder...");
  await editor.answerWithFolder("Compare With", "base");
  await shows(figure("tensors changed"), /^9$/);
  await shows(rows("Tensors").first(), `${MOST_CHANGED}0.5000`);
  await graftd("tuned", "cp", "model/layers/10", "twin");
  await editor.menu("10", "Compare With...");
  await editor.pick("Compare /model/layers/10", "Another node");
  await editor.asks("Compare with a node");
  await editor.input.fill("twin");
  await editor.pick("Compare with a node", "/twin");
  await shows(editor.view, "No differences");
  await graftd("tuned", "undo");
});

test("tabs and expanded rows outlast a reload of the window", async () => {
  await editor.menu("up_proj", "Inspect");
  await titled("up_proj");
  await Promise.all([editor.page.waitForEvent("load"), editor.command("Developer: Reload Window")]);
  await titled("/model/layers/10/mlp/up_proj");
  await editor.row("up_proj").waitFor();
  await editor.page.getByRole("tab", { name: /^Differences in tuned/ }).waitFor();
});

test("an evaluation follows the edits", async () => {
  await editor.menu("tuned", "Evaluate");
  await editor.view.getByLabel("Text to score").fill("w3 w4 w5 w6 w7");
  await press("Evaluate");
  await shows(region("History"), "no unsaved edits");
  const saved = await figure("perplexity").textContent();
  // With every logit zero, each of the 32 words is as likely as the next.
  await graftd("tuned", "set", "model/norm/weight", "0");
  await shows(figure("perplexity"), /^32(\.00)?$/);
  await shows(figure("as saved"), saved);
  await shows(rows("History").first(), "set /model/norm/weight 0");
  await editor.screenshot("evaluation light");
  await graftd("tuned", "close", "-f");
  await gone(editor.page.getByRole("tab", { name: /^Evaluation/ }));
});

test("a finding and a marked cell lead to the value", async () => {
  await editor.openFromExplorer("spoilt.safetensors");
  await press("Check Health");
  await rows("Findings").filter({ hasText: "Inf" }).getByRole("link").click();
  await valueIs("[5, 7] = Inf");
  await press("NaN at [301, 807]");
  await valueIs("[301, 807] = NaN");
  await editor.view.locator(".grid tbody td").first().click();
  await valueIs("[300, 800] = ");
});

test("a rename follows its node through others' edits, and asks if that was replaced", async () => {
  const file = "spoilt.safetensors";
  await editor.menu("first", "Rename...");
  await editor.asks("Rename");
  await graftd(file, "mv", "first", "moved");
  await editor.answer("Rename", "second");
  await editor.menu("second", "Rename...");
  await editor.asks("Rename");
  await graftd(file, "cp", "-f", "wide", "second");
  await editor.answer("Rename", "third");
  await editor.confirm("terminal ran: cp", "Cancel");
  assert.deepEqual(await workspace.names(file, "/"), ["second", "wide"]);
  await graftd(file, "close", "-f");
});

test("a file that does not open is salvaged", async () => {
  await editor.openFromExplorer("cut.safetensors");
  await press("Salvage...");
  await editor.answerWithFile("Salvage", "kept.safetensors", "cut-salvaged.safetensors");
  await titled("kept.safetensors");
  assert.deepEqual(await workspace.names("kept.safetensors", "/"), ["first"]);
  await editor.notification("lost 1").getByRole("button", { name: "List the Lost" }).click();
  await shows(editor.page.locator(".view-line"), "/wide:");
  await graftd("kept.safetensors", "close");
});

test("a graph lists its ends, and draws the nodes around a value", async () => {
  await editor.openFromExplorer("net.onnx");
  await shows(region("Inputs"), "xfloat32 [N, 2]");
  await shows(region("Outputs"), "yfloat32 [N, 2]");
  await shows(figure("opset"), "18");
  await figure("IR version").getByRole("link").click();
  await press("Set Value...");
  await editor.answer("Set Value", "8");
  await shows(editor.view.locator("pre"), "8");
  await goBack();
  await shows(figure("IR version"), "8");
  await press("Find");
  await editor.asks("Find in net.onnx");
  await editor.input.fill("hidden");
  await editor.pick("Find in net.onnx", "/project");
  const drawn = region("Neighbourhood");
  await shows(drawn, MARKUP);
  assert.deepEqual(
    [await drawn.getByRole("link").count(), await drawn.locator("path").count()],
    [5, 5],
  );
  await hasNoMarkup();
  await editor.screenshot("neighbourhood light");
  await follow("Neighbourhood", "residual");
  await titled("/residual");
  await editor.press("Alt+ArrowLeft");
  await titled("/project");
  await graftd("net.onnx", "close", "-f");
});

test("a run shows its best checkpoint, its first jump and NaN, and new checkpoints", async () => {
  await editor.command("graftd: Open as a Training Run");
  await editor.answerWithFolder("Open Training Run", "run");
  await shows(editor.view, "Best val_loss: step-4.pkl");
  await shows(editor.view.locator(".banner"), /First jump at step 5.*layers\/1/s);
  await shows(rows("Checkpoints").last(), "damaged");
  await press("largest change");
  await shows(rows("Timeline").first(), "layers/1");
  await hasNoMarkup();
  await editor.screenshot("run light");
  await editor.view.getByLabel("follow new checkpoints").check();
  renameSync(join(workspace.folder, "late.pkl"), join(workspace.folder, "run/step-7.pkl"));
  await eventually(async () => assert.equal(await rows("Checkpoints").count(), 7));
  await editor.view
    .locator(".banner", { hasText: "First NaN at step 6" })
    .getByRole("link")
    .first()
    .click();
  await valueIs("[2, 3] = NaN");
});
