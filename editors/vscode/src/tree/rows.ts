import type { DaemonState, Entry } from "../protocol/bindings";
import * as paths from "../protocol/paths";

export const PAGE = 200;

let rowsMade = 0;

/** A node, or at `/` a session. It keeps its identity when it moves, and so its place on screen. */
export class Row {
  readonly id = String(++rowsMade);
  /** As last listed, at `revision`. A session's own row has none. */
  entry: Entry | undefined;
  revision: number | undefined;
  isExpanded = false;
  /** As last listed. */
  children: Row[] = [];
  /** How many of its children to list. */
  limit = PAGE;
  /** A child that was revealed, which is listed even if it lies past the limit. */
  revealed: Row | undefined;

  constructor(
    readonly session: string,
    public path: string,
  ) {}
}

/** Stands for the children that are not listed yet. */
export class More {
  constructor(
    readonly parent: Row,
    readonly count: number,
  ) {}
}

/** Unsaved edits that wait for their file to be opened. */
export class Waiting {
  constructor(readonly edits: DaemonState["waiting"][number]) {}
}

export type Item = Row | More | Waiting;

/** The rows of one session that have been seen, by path. */
export class Rows {
  private byPath = new Map<string, Row>();

  constructor(private readonly session: string) {}

  at(path: string): Row {
    let row = this.byPath.get(path);
    if (!row) this.byPath.set(path, (row = new Row(this.session, path)));
    return row;
  }

  expanded(): string[] {
    return [...this.byPath.values()].filter((row) => row.isExpanded).map((row) => row.path);
  }

  follow(moves: paths.Moves): void {
    if (!moves.length) return;
    const moved = [];
    for (const [path, row] of this.byPath) {
      row.path = paths.follow(path, moves);
      if (row.path === path) continue;
      this.byPath.delete(path);
      moved.push(row);
    }
    for (const row of moved) this.byPath.set(row.path, row);
  }
}
