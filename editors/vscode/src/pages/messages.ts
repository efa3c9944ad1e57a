/** What the extension and a page's script say to each other. */

/** A page can call these and nothing else, and only on its own session or run. */
export const READS = [
  "ls",
  "info",
  "status",
  "cat",
  "hist",
  "heatmap",
  "grid",
  "node",
  "check",
  "diff",
  "eval",
  "compare",
  "table",
  "timeline",
] as const;
export const ACTIONS = [
  "save",
  "reload",
  "find",
  "check",
  "showChanges",
  "compare",
  "evaluate",
  "setValue",
  "salvage",
  "terminal",
] as const;

export type Action = (typeof ACTIONS)[number];

/** A `position` is the element of a tensor to show. A run has no session. */
export type Subject =
  | { kind: "node"; path: string; position?: number[] }
  | { kind: "check" }
  | { kind: "diff"; other: string | null; path: string }
  | { kind: "eval" }
  | { kind: "run"; run: string[] };

/** Whether its page has a find box. */
export function isReport({ kind }: Subject): boolean {
  return kind === "check" || kind === "diff" || kind === "run";
}

/** What a tab needs to come back after the window reloads. */
export interface Bookmark {
  subject: Subject;
  file?: string;
}

export type ToPage =
  | { type: "show"; bookmark: Bookmark; name: string; back?: string; isUpdate: boolean }
  | { type: "opening" | "failed"; message: string; isSalvageable?: boolean }
  | { type: "find" }
  | { type: "answer"; id: number; result?: unknown; error?: string };

export type FromPage =
  | { type: "ready" | "focus" | "retry" | "reopen" | "back" }
  | { type: "ask"; id: number; method: (typeof READS)[number]; params: object }
  | { type: "cancel"; id: number }
  | ({ type: "go" } & Bookmark)
  | { type: "act"; action: Action };
