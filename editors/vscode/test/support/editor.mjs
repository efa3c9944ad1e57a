// VS Code in Chromium, driven by mouse and keyboard.
import { execFileSync } from "node:child_process";
import { readdirSync } from "node:fs";
import { setTimeout as sleep } from "node:timers/promises";
import { fileURLToPath } from "node:url";
import { chromium } from "playwright-core";
import { Server } from "./server.mjs";

const STEP_MS = Number(process.env.STEP_SECONDS ?? 60) * 1000;
const OFFLINE = [
  "--disable-background-networking",
  "--disable-component-update",
  "--disable-sync",
  "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
];

/** Repeats a check until it stops throwing. */
export async function eventually(check) {
  for (const deadline = Date.now() + STEP_MS; ; await sleep(100)) {
    try {
      return await check();
    } catch (error) {
      if (Date.now() > deadline) throw error;
    }
  }
}

export class Editor {
  constructor(workspace) {
    this.workspace = workspace;
    this.server = new Server(workspace);
  }

  async start() {
    const address = await this.server.start();
    const executablePath =
      process.env.CHROMIUM ?? execFileSync("which", ["chromium"], { encoding: "utf8" }).trim();
    this.browser = await chromium.launch({ executablePath, args: OFFLINE });
    const context = await this.browser.newContext({
      viewport: { width: 1360, height: 860 },
      permissions: ["clipboard-read", "clipboard-write"],
    });
    context.setDefaultTimeout(STEP_MS);
    await context.request.post(`${address}login`, { form: { password: this.server.password } });
    const page = (this.page = await context.newPage());
    await page.goto(`${address}?folder=${encodeURIComponent(this.workspace.folder)}`);
    await page.locator(".explorer-folders-view [role=treeitem]").first().waitFor();
    this.tree = page.getByRole("tree", { name: "Checkpoints" });
    this.statusBar = page.locator(".statusbar-item:has(.codicon-database)");
    this.input = page.locator(".quick-input-box input");
    this.view = page
      .locator("iframe.webview.ready:visible")
      .contentFrame()
      .locator("#active-frame")
      .contentFrame()
      .locator("main");
  }

  async stop() {
    await this.browser?.close();
    await this.server.stop();
  }

  row(name) {
    const label = this.page.locator(".label-name").getByText(name, { exact: true });
    return this.tree.getByRole("treeitem").filter({ has: label });
  }

  /** Clicks a row for the keys that follow. A page that was just shown may take the focus late. */
  async focus(name) {
    await eventually(async () => {
      await this.row(name).first().click();
      await sleep(400);
      await this.tree.and(this.page.locator(":focus")).waitFor({ timeout: 500 });
    });
  }

  async expand(...names) {
    for (const name of names) {
      const row = this.row(name).first();
      if ((await row.getAttribute("aria-expanded")) === "false")
        await row.locator(".monaco-tl-twistie").click();
      await row.and(this.page.locator("[aria-expanded=true]")).waitFor();
    }
  }

  async press(...keys) {
    for (const key of keys) await this.page.keyboard.press(key);
  }

  /** Types into the box that has this title, and accepts. */
  async answer(title, text) {
    await this.page.locator(".quick-input-title", { hasText: title }).waitFor();
    await this.input.fill(text);
    await this.press("Enter");
  }

  /** The file dialog fills in its own box, and takes keys only when it has. */
  async answerWithFile(title, name) {
    await this.page.locator(".quick-input-title", { hasText: title }).waitFor();
    await this.page.locator(".quick-input-list [role=option]", { hasText: "train.pt" }).waitFor();
    await this.input.fill(`${this.workspace.folder}/${name}`);
    await sleep(500);
    await this.press("Enter");
  }

  async command(title) {
    await this.press("F1");
    await this.input.fill(`>${title}`);
    await this.page.locator(".quick-input-list .focused", { hasText: title }).waitFor();
    await this.press("Enter");
  }

  async menu(name, item) {
    const entry = this.page
      .getByRole("menuitem")
      .filter({ has: this.page.getByText(item, { exact: true }) });
    // Rows may move between finding one and clicking it.
    await eventually(async () => {
      await this.row(name).first().click({ button: "right" });
      await entry.hover({ timeout: 3000 }).catch(async (error) => {
        await this.press("Escape");
        throw error;
      });
    });
    await sleep(200); // a menu ignores a click that comes at once
    await entry.click();
  }

  async openFromExplorer(name) {
    const explorer = this.page.locator(".explorer-folders-view");
    const file = (name) => explorer.getByRole("treeitem", { name, exact: true });
    if (!(await explorer.isVisible()))
      await this.page.getByRole("tab", { name: /^Explorer/ }).click();
    // Files that were written while it was hidden come late, and move the rows.
    for (const each of readdirSync(this.workspace.folder)) await file(each).waitFor();
    await file(name).click();
  }

  notification(text) {
    return this.page.locator(".notification-toast", { hasText: text });
  }

  async confirm(text, button) {
    await this.page
      .locator(".monaco-dialog-box", { hasText: text })
      .getByRole("button", { name: button })
      .click();
  }

  async screenshot(name) {
    await this.page.screenshot({
      path: fileURLToPath(new URL(`../../screenshots/${name}.png`, import.meta.url)),
    });
  }
}
