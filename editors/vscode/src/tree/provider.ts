import * as vscode from "vscode";
import type { Daemon } from "../daemon";
import type { Entry } from "../protocol/bindings";
import { hasKind } from "../protocol/errors";
import * as paths from "../protocol/paths";
import type { Sessions } from "../sessions";
import { showError } from "../ui/messages";
import { moreItem, nodeItem, sessionItem, waitingItem } from "./appearance";
import { type Item, More, PAGE, Row, Rows, Waiting } from "./rows";

export class Provider implements vscode.TreeDataProvider<Item> {
  private readonly changed = new vscode.EventEmitter<Row | undefined>();
  readonly onDidChangeTreeData = this.changed.event;
  private readonly rows = new Map<string, Rows>();
  private drawn = "";
  /** What `expanded` gave before the window was reloaded. */
  formerlyExpanded: Record<string, string[]> = {};

  constructor(
    private readonly daemon: Daemon,
    private readonly sessions: Sessions,
  ) {
    daemon.onDidChangeState(() => daemon.state !== "connecting" && this.refresh());
    sessions.onDidEdit(({ session, moves }) => {
      this.rows.get(session)?.follow(moves);
      this.refresh(this.at(session, "/"));
    });
    sessions.onDidChangeList(() => {
      for (const id of this.rows.keys()) if (!sessions.get(id)) this.rows.delete(id);
      // Every one-shot call comes and goes as a client, which the tree does not show.
      const drawn = JSON.stringify([
        sessions.all.map(({ session, resident }) => [session, resident]),
        sessions.waiting,
      ]);
      if (drawn !== this.drawn) this.refresh();
      this.drawn = drawn;
    });
  }

  at(session: string, path: string): Row {
    let rows = this.rows.get(session);
    if (!rows) {
      this.rows.set(session, (rows = new Rows(session)));
      for (const each of this.formerlyExpanded[session] ?? []) rows.at(each).isExpanded = true;
      delete this.formerlyExpanded[session];
    }
    return rows.at(path);
  }

  /** The paths of the expanded rows, by session. */
  expanded(): Record<string, string[]> {
    return Object.fromEntries([...this.rows].map(([session, rows]) => [session, rows.expanded()]));
  }

  refresh(row?: Row): void {
    this.changed.fire(row);
  }

  /** The node at a path, with its printed path, or nothing if there is none. */
  async lookUp(session: string, path: string): Promise<Entry | undefined> {
    try {
      return (await this.daemon.read("ls", { session, path, itself: true, long: true })).entries[0];
    } catch (error) {
      if (hasKind(error, "NotFoundError")) return undefined;
      throw error;
    }
  }

  /** A row with what is at its path now, even if the tree has never listed it. */
  async current(row: Row): Promise<Row> {
    const revision = this.sessions.get(row.session)?.revision;
    return Object.assign(row, { revision, entry: await this.lookUp(row.session, row.path) });
  }

  /** As `lookUp`, but a quantized weight that is stored under another name gives its codes. */
  async lookUpWeight(session: string, path: string): Promise<Entry | undefined> {
    const entry = await this.lookUp(session, path);
    const home = entry ? undefined : await this.lookUp(session, paths.parent(path));
    if (!home) return entry;
    const params = { session, path: home.path, long: true, limit: PAGE };
    const { entries } = await this.daemon.read("ls", params);
    return entries.find(({ quantized }) => quantized?.path === path);
  }

  getTreeItem(row: Item): vscode.TreeItem {
    if (row instanceof More) return moreItem(row);
    if (row instanceof Waiting) return waitingItem(row, this.sessions.nameOfFile(row.edits.file));
    if (row.entry) return nodeItem(row, row.entry);
    const state = row.path === "/" && this.sessions.get(row.session);
    return state
      ? sessionItem(row, state, this.sessions.nameOf(row.session))
      : { id: row.id, label: paths.lastName(row.path) };
  }

  getParent(row: Item): Row | undefined {
    if (row instanceof More) return row.parent;
    return row instanceof Waiting || row.path === "/"
      ? undefined
      : this.at(row.session, paths.parent(row.path));
  }

  /** The row to go on from once these have gone. A directory may go with its last entry. */
  survivor(first: Row, leaving: Row[]): Row | undefined {
    const parent = this.getParent(first);
    if (!parent) return undefined;
    if (leaving.includes(parent)) return this.survivor(parent, leaving);
    const place = parent.children.indexOf(first);
    const stays = (row: Row) => !leaving.includes(row);
    return (
      parent.children.slice(place + 1).find(stays) ??
      parent.children.findLast(stays) ??
      this.survivor(parent, leaving) ??
      parent
    );
  }

  async getChildren(row?: Item): Promise<Item[]> {
    if (!["ready", "connecting"].includes(this.daemon.state)) return [];
    if (!row) {
      const { all, waiting } = this.sessions;
      return [
        ...waiting.map((edits) => new Waiting(edits)),
        ...all.map(({ session }) => this.at(session, "/")),
      ];
    }
    if (!(row instanceof Row) || this.daemon.state !== "ready") return [];
    try {
      return await this.list(row);
    } catch (error) {
      // If it has just gone, or the daemon has, another refresh is on its way.
      if (!hasKind(error, "NotFoundError") && this.daemon.state === "ready") showError(error);
      return [];
    }
  }

  private async list(parent: Row): Promise<(Row | More)[]> {
    const { session, path, limit, revealed } = parent;
    const all = vscode.workspace.getConfiguration("graftd").get<boolean>("showHidden");
    const { entries, total, revision, directory } = await this.daemon.read("ls", {
      session,
      path,
      limit,
      all,
      long: true,
    });
    // A file that holds one bare tensor has no directory to list.
    if (directory === null) return [];
    let unlisted = total - entries.length;
    if (
      revealed &&
      paths.parent(revealed.path) === path &&
      !entries.some((entry) => entry.path === revealed.path)
    ) {
      const entry = await this.lookUp(session, revealed.path);
      if (entry?.path === revealed.path) entries.push(entry);
      if (entry && (all || !entry.hidden)) unlisted--;
    }
    const rows = entries.map((entry) =>
      Object.assign(this.at(session, entry.path), { entry, revision }),
    );
    parent.children = rows;
    return unlisted > 0 ? [...rows, new More(parent, unlisted)] : rows;
  }
}
