import * as vscode from "vscode";
import type { SessionState } from "./protocol/bindings";
import { counted } from "./protocol/units";
import { type Item, Row } from "./tree/rows";
import { withoutIcons } from "./ui/messages";
import type { Workbench } from "./workbench";

/** The argument of a key that was pressed on a page. */
const ON_PAGE = "page";

/** An editor tab, and what it shows. */
export interface Tab {
  readonly panel: vscode.WebviewPanel;
  /** None if its file did not open, and two if it compares open checkpoints. */
  readonly sessions: string[];
  readonly node: Row | undefined;
  /** Goes to the page's own find box, if it has one. */
  find(): boolean;
}

/**
 * Decides what a command applies to: the row whose menu it came from, else what is on screen.
 * When the screen shows several checkpoints and the user could mean either, it asks.
 */
export class Targets {
  private readonly changed = new vscode.EventEmitter<void>();
  readonly onDidChange = this.changed.event;
  private readonly tabs = new Set<Tab>();
  /** The tab that the user has turned to since the tree's selection last changed. */
  private touched: Tab | undefined;

  constructor(
    private readonly bench: Pick<Workbench, "daemon" | "sessions" | "tree">,
    private readonly view: vscode.TreeView<Item>,
  ) {
    view.onDidChangeSelection(() => this.touch(undefined));
    view.onDidChangeVisibility(() => this.refresh());
  }

  watch(tab: Tab): void {
    this.tabs.add(tab);
    tab.panel.onDidChangeViewState(() => (tab.panel.active ? this.touch(tab) : this.refresh()));
    tab.panel.onDidDispose(() => {
      this.tabs.delete(tab);
      this.refresh();
    });
  }

  touch(tab: Tab | undefined): void {
    this.touched = tab;
    this.refresh();
  }

  refresh(): void {
    this.changed.fire();
  }

  /** The checkpoint on screen that was touched last, or the only one. */
  current(): SessionState | undefined {
    const { sessions } = this.bench;
    const only = sessions.all.length === 1 ? sessions.all[0] : undefined;
    return sessions.get(this.candidates(undefined)[0]) ?? only;
  }

  /** Whether the key was pressed on a page that took the search itself. */
  findOnPage(target: unknown): boolean {
    return target === ON_PAGE && this.activeTab()?.find() === true;
  }

  async session(target: unknown): Promise<SessionState | undefined> {
    const { daemon, sessions } = this.bench;
    // Taken first, since the user may turn to something else while it connects.
    const [candidates, tab] = [this.candidates(target), this.leadingTab(target)];
    await daemon.connect();
    if (!candidates.length && (tab || target === ON_PAGE))
      throw new Error("This page shows no open checkpoint.");
    return this.choose(candidates.length ? candidates : sessions.all.map(({ session }) => session));
  }

  /**
   * The checkpoint for a key or a title button of the view. These come with the row that has the
   * tree's cursor, which stays behind when a page is opened or another row is revealed.
   */
  async sessionInView(cursor: unknown): Promise<SessionState | undefined> {
    const rows = cursor instanceof Row ? [...this.selection(), cursor] : this.selection();
    const candidates = [...rows.map((row) => row.session), ...this.onPages()];
    return candidates.length ? this.choose(candidates) : this.session(undefined);
  }

  /** As in the Explorer: the selection, unless the command came from a row outside it. */
  async rows(target: unknown): Promise<Row[]> {
    const [selected, leading] = [this.selection(), this.leadingTab(target)?.node];
    if (target instanceof Row && !selected.includes(target)) return [target];
    // Only the palette gives no argument. The view gives one even when no node has its cursor.
    if (target !== undefined) {
      if (new Set(selected.map((row) => row.session)).size > 1)
        throw new Error("The selection spans several checkpoints. Select nodes of one.");
      return selected;
    }
    const shown = this.activeTab()?.node;
    const state = await this.session(target);
    if (!state) return [];
    const own = selected.filter((row) => row.session === state.session);
    if (own.length && (!leading || own.includes(leading))) return own;
    if (shown?.session !== state.session) return [this.bench.tree.at(state.session, "/")];
    return [await this.bench.tree.current(shown)];
  }

  /** The row that a command came from, else the first that it applies to. */
  async row(target: unknown): Promise<Row | undefined> {
    return target instanceof Row ? target : (await this.rows(target))[0];
  }

  private selection(): Row[] {
    const rows = this.view.visible ? this.view.selection.filter((row) => row instanceof Row) : [];
    return rows.filter((row) => this.bench.sessions.get(row.session));
  }

  private activeTab(): Tab | undefined {
    return [...this.tabs].find((tab) => tab.panel.active);
  }

  /** The active tab, if the user is working in it and not in the tree. */
  private leadingTab(target: unknown): Tab | undefined {
    const tab = this.activeTab();
    return target === ON_PAGE || tab === this.touched ? tab : undefined;
  }

  private onPages(): string[] {
    const active = this.activeTab();
    const tabs = active ? [active] : [...this.tabs].filter((tab) => tab.panel.visible);
    return tabs.flatMap((tab) => tab.sessions);
  }

  /** The sessions that the user may mean, likeliest first. */
  private candidates(target: unknown): string[] {
    if (target instanceof Row) return [target.session];
    const tab = this.leadingTab(target);
    if (tab || target === ON_PAGE) return tab?.sessions ?? [];
    return [...this.selection().map((row) => row.session), ...this.onPages()];
  }

  private async choose(candidates: string[]): Promise<SessionState | undefined> {
    const { sessions } = this.bench;
    const states = [...new Set(candidates)].flatMap((id) => sessions.get(id) ?? []);
    if (!states.length) throw new Error("The checkpoint is not open. Open it from the Explorer.");
    if (states.length === 1) return states[0];
    const choices = states.map(({ session, file, unsaved }) => ({
      label: withoutIcons(sessions.nameOf(session)),
      description: unsaved ? counted(unsaved, "unsaved edit") : "",
      detail: withoutIcons(file),
      session,
    }));
    const chosen = await vscode.window.showQuickPick(choices, { title: "Which checkpoint?" });
    return sessions.get(chosen?.session);
  }
}
