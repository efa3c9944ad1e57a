// VS Code in Chromium, driven by mouse and keyboard.
import assert from "node:assert/strict";
import { execFileSync } from "node:child_process";
import { existsSync, readdirSync } from "node:fs";
import { join } from "node:path";
import { setTimeout as sleep } from "node:timers/promises";
import { fileURLToPath } from "node:url";
import { chromium } from "playwright-core";
import { Server } from "./server.mjs";

const STEP_MS = Number(process.env.STEP_SECONDS ?? 60) * 1000;
/** For one attempt of a step that is repeated. */
const BRIEFLY = { timeout: 4000 };
const GONE = { state: "detached" };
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
    this.frame = page
      .locator("iframe.webview.ready:visible")
      .last()
      .contentFrame()
      .locator("#active-frame")
      .contentFrame();
    this.view = this.frame.locator("main");
  }

  async stop() {
    await this.browser?.close();
    await this.server.stop();
  }

  row(name) {
    const label = this.page.locator(".label-name").getByText(name, { exact: true });
    return this.tree.getByRole("treeitem").filter({ has: label });
  }

  /** Clicks a row for the keys that follow, and waits for the page that a leaf shows. */
  async focus(name) {
    const row = this.row(name).first();
    await eventually(async () => {
      await row.click();
      if ((await row.getAttribute("aria-expanded")) === null)
        await this.view.locator("h1", { hasText: name }).waitFor(BRIEFLY);
      await this.isFocused(name, BRIEFLY);
    });
  }

  async isFocused(name, options) {
    await this.row(name).and(this.page.locator(":focus .focused")).waitFor(options);
  }

  async expand(...names) {
    for (const name of names) {
      const row = this.row(name).first();
      await eventually(async () => {
        if ((await row.getAttribute("aria-expanded")) === "false")
          await row.locator(".monaco-tl-twistie").click();
        await row.and(this.page.locator("[aria-expanded=true]")).waitFor(BRIEFLY);
      });
    }
  }

  async press(...keys) {
    for (const key of keys) await this.page.keyboard.press(key);
  }

  /** Waits for the box or the list that has this title. */
  async asks(title) {
    await this.page.locator(".quick-input-title", { hasText: title }).waitFor();
  }

  option(text) {
    return this.page.locator(".quick-input-list [role=option]", { hasText: text }).first();
  }

  async answer(title, text) {
    await this.asks(title);
    await this.input.fill(text);
    await this.press("Enter");
  }

  async pick(title, text) {
    await this.asks(title);
    await this.option(text).click();
  }

  /** Types a name into a file dialog, once that has listed the folder and filled in its own box. */
  async answerWithFile(title, name, suggestion = "") {
    const { folder } = this.workspace;
    await this.asks(title);
    await this.option("..").waitFor();
    await eventually(async () =>
      assert.equal(await this.input.inputValue(), `${folder}/${suggestion}`),
    );
    await this.isDialogIdle();
    await this.input.fill(`${folder}/${name}`);
    // Enter takes the highlighted entry, which lags behind the text.
    const highlighted = this.page.locator(".quick-input-list .focused");
    if (existsSync(join(folder, name))) await highlighted.filter({ hasText: name }).waitFor();
    else await highlighted.waitFor(GONE);
    await this.isDialogIdle();
    await this.press("Enter");
  }

  async answerWithFolder(title, name) {
    await this.pick(title, name);
    await eventually(async () =>
      assert.equal(await this.input.inputValue(), `${this.workspace.folder}/${name}/`),
    );
    const ok = this.page.locator(".quick-input-widget").getByRole("button", { name: "OK" });
    // The dialog ignores a click while it lists the folder.
    await eventually(async () => {
      if (await ok.isVisible()) await ok.click(BRIEFLY);
      await ok.waitFor({ state: "hidden", ...BRIEFLY });
    });
  }

  async isDialogIdle() {
    await this.page.locator(".quick-input-progress.active").waitFor(GONE);
  }

  /** Closes the box that has this title. */
  async dismiss(title) {
    await this.asks(title);
    // A page takes the focus back late, and then a file dialog stays open without the keys.
    await eventually(async () => {
      if (await this.input.isVisible()) await this.input.press("Escape", BRIEFLY);
      await this.input.waitFor({ state: "hidden", ...BRIEFLY });
    });
  }

  async command(title) {
    // A page or a revealed row may take the focus at any moment, which closes the palette.
    await eventually(async () => {
      await this.press("F1");
      await this.input.fill(`>${title}`, BRIEFLY);
      await this.page.locator(".quick-input-list .focused", { hasText: title }).waitFor(BRIEFLY);
      // So Enter is sent in the same step as the check, and reaches nothing else.
      await this.input.evaluate((box) => {
        const { activeElement, defaultView } = box.ownerDocument;
        if (activeElement !== box) throw new Error("The palette has lost the focus");
        const enter = { key: "Enter", code: "Enter", keyCode: 13, bubbles: true };
        box.dispatchEvent(new defaultView.KeyboardEvent("keydown", enter));
      });
    });
  }

  async menu(name, item) {
    const entry = this.page
      .getByRole("menuitem")
      .filter({ has: this.page.getByText(item, { exact: true }) });
    // Rows may move between finding one and clicking it.
    await eventually(async () => {
      await this.row(name).first().click({ button: "right" });
      try {
        await this.row(name).first().and(this.page.locator(".focused")).waitFor(BRIEFLY);
        await entry.hover(BRIEFLY);
        await entry.and(this.page.locator(":focus")).waitFor(BRIEFLY);
      } catch (error) {
        await this.press("Escape");
        throw error;
      }
    });
    // A menu ignores a click that comes at once, but not a key.
    await this.press("Enter");
  }

  async dismissNotifications() {
    await this.command("Notifications: Clear All Notifications");
    await this.notification("").first().waitFor(GONE);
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
    const dialog = this.page.locator(".monaco-dialog-box", { hasText: text });
    // A dialog advises no flags, though it may quote a command that someone ran.
    assert.doesNotMatch((await dialog.innerText()).replace(/ ran: .*/g, ""), /\s(-f|--lossy)\b/);
    await dialog.getByRole("button", { name: button }).click();
  }

  async screenshot(name) {
    await this.page.screenshot({
      path: fileURLToPath(new URL(`../../screenshots/${name}.png`, import.meta.url)),
    });
  }
}
