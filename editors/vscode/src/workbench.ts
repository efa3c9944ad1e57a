import { setTimeout as sleep } from "node:timers/promises";
import * as vscode from "vscode";
import { Daemon } from "./daemon";
import type { Change } from "./protocol/bindings";
import * as paths from "./protocol/paths";
import { counted } from "./protocol/units";
import { Sessions } from "./sessions";
import { Targets } from "./targets";
import { dragging } from "./tree/dragging";
import { Provider } from "./tree/provider";
import { type Item, Row } from "./tree/rows";
import { showError } from "./ui/messages";

const EXPANDED = "expanded";
const [REVEAL_TRIES, REVEAL_PAUSE_MS] = [5, 250];

/** The Checkpoints view, and the parts that every command uses. */
export class Workbench implements vscode.Disposable {
  readonly daemon = new Daemon();
  readonly sessions = new Sessions(this.daemon);
  readonly tree = new Provider(this.daemon, this.sessions);
  readonly view = vscode.window.createTreeView("graftd.checkpoints", {
    treeDataProvider: this.tree,
    dragAndDropController: dragging,
    canSelectMany: true,
    showCollapseAll: true,
  });
  readonly targets: Targets = new Targets(this, this.view);
  private reveals = 0;
  private revealing = Promise.resolve(true);

  constructor(memory: vscode.Memento) {
    const { view, sessions, tree } = this;
    tree.formerlyExpanded = memory.get(EXPANDED, {});
    const remember = () => void memory.update(EXPANDED, tree.expanded());
    const toggle = (row: Item, isExpanded: boolean) => {
      if (row instanceof Row) row.isExpanded = isExpanded;
      remember();
    };
    view.onDidExpandElement(({ element }) => toggle(element, true));
    view.onDidCollapseElement(({ element }) => toggle(element, false));
    sessions.onDidChangeList(() => this.updateBadge());
    sessions.onDidEdit((change) => {
      this.updateBadge();
      this.keepSelection(change);
      if (change.moves.length) remember();
    });
  }

  async reveal(session: string, path: string, focus = false): Promise<void> {
    const row = this.tree.at(session, path);
    let outdated: Row | undefined;
    for (let child = row, parent; (parent = this.tree.getParent(child)); child = parent) {
      parent.revealed = child;
      if (child.revision !== this.sessions.get(session)?.revision) outdated = parent;
    }
    if (outdated) this.tree.refresh(this.tree.at(session, "/"));
    const turn = ++this.reveals;
    // The view drops or refuses a reveal that comes while it is redrawing.
    for (let tries = 1; tries <= REVEAL_TRIES; tries++) {
      const isAccepted = await this.revealInTurn(row, focus);
      const isDone = () => isAccepted && (path !== "/" || row.isExpanded);
      if (!isDone()) await sleep(tries * REVEAL_PAUSE_MS);
      if (isDone() || turn !== this.reveals || !this.sessions.get(session)) return;
    }
  }

  dispose(): void {
    this.view.dispose();
    this.daemon.dispose();
  }

  /** The view runs reveals side by side, so an earlier one could end last and keep the selection. */
  private revealInTurn(row: Row, focus: boolean): Promise<boolean> {
    const reveal = () => this.view.reveal(row, { focus, expand: row.path === "/" });
    return (this.revealing = this.revealing.then(reveal).then(
      () => true,
      () => false,
    ));
  }

  private updateBadge(): void {
    const { all, waiting } = this.sessions;
    const value = all.filter((state) => state.unsaved).length + waiting.length;
    this.view.badge = { value, tooltip: counted(value, "unsaved checkpoint") };
  }

  /** The view forgets a selected row that has left its parent, or its parent's first pages. */
  private keepSelection({ session, moves }: Change): void {
    const [row, ...others] = this.view.selection;
    if (!(row instanceof Row) || row.session !== session || !this.view.visible) return;
    // A reveal selects one row, so several are left alone unless they would all be forgotten.
    const isLost = ([source, destination]: [string, string]) =>
      paths.isWithin(row.path, destination) &&
      (!others.length || paths.parent(source) !== paths.parent(destination));
    if (moves.flat().some(isLost)) this.reveal(session, row.path).catch(showError);
  }
}
