import * as vscode from "vscode";
import type { Daemon } from "./daemon";
import type { Attached, Change, DaemonState, SessionState } from "./protocol/bindings";
import type { Link } from "./protocol/link";
import { showError, showNotices } from "./ui/messages";

/** The daemon's shared sessions, kept current, and opened again in a new daemon. */
export class Sessions {
  all: SessionState[] = [];
  /** Unsaved edits that another daemon left, and that no session here holds. */
  waiting: DaemonState["waiting"] = [];
  socket = "";
  /** When the daemon last said that the list had changed. */
  announced = 0;
  private readonly listChanged = new vscode.EventEmitter<void>();
  readonly onDidChangeList = this.listChanged.event;
  private readonly edited = new vscode.EventEmitter<Change>();
  readonly onDidEdit = this.edited.event;
  private readonly outdated = new vscode.EventEmitter<SessionState>();
  readonly onDidChangeFile = this.outdated.event;
  private readonly joined = new Set<string>();
  private listings = 0;
  private shown = 0;

  constructor(private readonly daemon: Daemon) {
    daemon.prepare = (link) => this.attach(link);
  }

  get(id: string | undefined): SessionState | undefined {
    return this.all.find((state) => state.session === id);
  }

  nameOf(id: string): string {
    return this.nameOfFile(this.get(id)?.file ?? "");
  }

  /** A file's name, with as many folders as it takes to tell it from the others in the view. */
  nameOfFile(file: string): string {
    const parts = file.split("/");
    const listed = [...this.all, ...this.waiting].map((each) => each.file);
    const rivals = listed.filter((other) => other !== file);
    const endings = parts.map((_, index) => parts.slice(index).join("/"));
    const isUnique = (ending: string) => !rivals.some((other) => other.endsWith(`/${ending}`));
    return endings.findLast((ending) => ending && isUnique(ending)) ?? "";
  }

  others(state: SessionState): Attached[] {
    return state.clients.filter((client) => !this.daemon.owns(client.id));
  }

  async open(file: string): Promise<string> {
    const opened = await this.daemon.work("open", { file });
    showNotices(opened, this.nameOfFile(opened.file));
    await this.join(opened.file);
    return opened.session;
  }

  /** Lists again. Nothing announces the edits that another daemon leaves behind. */
  async refresh(): Promise<void> {
    await this.list(await this.daemon.connect());
  }

  /** Become a client of a session that is open, which keeps it from being dropped as idle. */
  private async join(file: string): Promise<void> {
    this.joined.add((await this.daemon.read("open", { file })).session);
    await this.refresh();
  }

  private async attach(link: Link): Promise<void> {
    link.on<Change>("didChange", (change) => {
      this.apply(change);
      this.edited.fire(change);
    });
    link.on<{ session: string }>("didChangeFile", ({ session }) => {
      const state = this.get(session);
      if (state) this.outdated.fire(state);
    });
    link.on<{ session: string }>("didClose", ({ session }) => this.joined.delete(session));
    for (const { session, file, unsaved } of this.all) {
      if (!unsaved && !this.joined.has(session)) continue;
      try {
        showNotices(await link.call("open", { file }), this.nameOfFile(file));
        if (!this.joined.has(session)) await link.call("detach", { session });
      } catch (error) {
        if (!link.isOpen) throw error;
        showError(error);
      }
    }
    link.on("didChangeSessions", () => {
      this.announced = Date.now();
      this.list(link).catch((error) => link.isOpen && showError(error));
    });
    await link.call("subscribe", {});
    await this.list(link);
  }

  private apply({ session, revision, unsaved }: Change): void {
    const state = this.get(session);
    if (state && state.revision <= revision) Object.assign(state, { revision, unsaved });
  }

  private async list(link: Link): Promise<void> {
    const listing = ++this.listings;
    const meanwhile: Change[] = [];
    const listener = this.onDidEdit((change) => meanwhile.push(change));
    const status = await link.call("daemonStatus", {}).finally(() => void listener.dispose());
    // Answers can overtake each other.
    if (listing < this.shown) return;
    this.shown = listing;
    this.socket = status.socket;
    this.all = status.sessions.filter((state) => !state.private);
    // So can an edit that was made after the daemon had read the revisions.
    for (const change of meanwhile) this.apply(change);
    this.waiting = status.waiting ?? [];
    this.listChanged.fire();
  }
}
