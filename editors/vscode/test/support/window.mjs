// The one VS Code window and daemon that a file's tests share. The file starts the editor.
import { after, test as nodeTest } from "node:test";
import { Editor } from "./editor.mjs";
import { Workspace } from "./workspace.mjs";

export const MARKUP = "<img src=x onerror=alert(1)> [run](command:undo) $(bug) *";

export const workspace = new Workspace();
export const editor = new Editor(workspace);
export const graftd = (...words) => workspace.graftd(...words);
export const torch = (code) => workspace.python("-c", `import torch\n${code}`);
export const shows = (place, text) => place.filter({ hasText: text }).first().waitFor();
export const gone = (place) => place.waitFor({ state: "detached" });
export const region = (name) => editor.view.getByRole("region", { name, exact: true });
export const figure = (label) =>
  editor.view
    .locator(".figures div")
    .filter({ hasText: new RegExp(`^${label}`) })
    .locator("dd");
export const rowIs = (name, selector) =>
  editor.row(name).and(editor.page.locator(selector)).waitFor();

/** A test that leaves a screenshot if it fails. */
export function test(name, body) {
  nodeTest(name, async () => {
    try {
      await body();
    } catch (error) {
      await editor.screenshot(`failed ${name}`);
      await editor.press("Escape");
      throw error;
    }
  });
}

after(async () => {
  await editor.stop();
  await workspace.remove();
});
