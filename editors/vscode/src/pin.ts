import type { Change } from "./protocol/bindings";
import { cancellation, hasKind } from "./protocol/errors";
import * as paths from "./protocol/paths";
import type { Row } from "./tree/rows";
import { confirm } from "./ui/messages";
import type { Workbench } from "./workbench";

/** Keeps hold of some rows' nodes while the user types and others go on editing. */
export class Pin {
  readonly session: string;
  paths: string[];
  private revision: number | undefined;
  /** An edit that removed or replaced one of the nodes. */
  private rival: Change | undefined;
  private readonly listener;

  constructor(
    private readonly bench: Workbench,
    rows: [Row, ...Row[]],
  ) {
    [this.session, this.revision] = [rows[0].session, rows[0].revision];
    this.paths = rows.map((row) => row.path);
    // Rows that are out of date keep their revision, and so the daemon refuses the edit.
    const isCurrent = this.revision === bench.sessions.get(this.session)?.revision;
    this.listener = bench.sessions.onDidEdit(
      (change) => isCurrent && change.session === this.session && this.follow(change),
    );
  }

  get path(): string {
    return this.paths[0] ?? "/";
  }

  /** Makes an edit of the nodes where they are now. It asks first if they are no longer the same. */
  async edit<Result>(
    attempt: (context: { session: string; ifRevision?: number }) => Promise<Result>,
  ): Promise<Result> {
    const { session, bench } = this;
    for (;;) {
      const { rival, revision } = this;
      this.rival = undefined;
      if (rival && !(await this.overrules(rival))) throw cancellation();
      try {
        return await attempt({ session, ifRevision: revision });
      } catch (error) {
        if (!hasKind(error, "ConflictError")) throw error;
        // The news of an edit that got in first arrives before this answer.
        await bench.daemon.read("status", { session });
        if (this.revision === revision) throw error;
      }
    }
  }

  [Symbol.dispose](): void {
    this.listener.dispose();
  }

  private follow(change: Change): void {
    const reached = [...change.paths, ...change.moves.flat().map(([, destination]) => destination)];
    this.revision = change.revision;
    this.paths = this.paths.map((path) => {
      const moved = paths.follow(path, change.moves);
      const isReached = change.action !== "save" && reached.some((at) => paths.isWithin(path, at));
      if (moved === path && isReached) this.rival = change;
      return moved;
    });
  }

  private async overrules({ author, command }: Change): Promise<boolean> {
    const name = this.bench.sessions.nameOf(this.session);
    const question = `${name}: Go on with what is now at ${this.paths.join(", ")}?`;
    return Boolean(await confirm(question, `Meanwhile, ${author} ran: ${command}`, "Go On"));
  }
}
