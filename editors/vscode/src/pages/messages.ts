/** What the extension and a page's script say to each other. */

/** A page can call these and nothing else, and only on its own session. */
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
] as const;
export const ACTIONS = [
  "save",
  "reload",
  "find",
  "check",
  "showChanges",
  "compare",
  "terminal",
] as const;

export type Subject =
  { kind: "node"; path: string } | { kind: "check" } | { kind: "diff"; other: string | null };

export type ToPage =
  | { type: "show"; subject: Subject; checkpoint: string; isUpdate: boolean }
  | { type: "opening" | "failed"; message: string }
  | { type: "answer"; id: number; result?: unknown; error?: string };

export type FromPage =
  | { type: "ready" | "focus" | "retry" | "reopen" }
  | { type: "ask"; id: number; method: (typeof READS)[number]; params: object }
  | { type: "cancel"; id: number }
  | { type: "go"; path: string }
  | { type: "act"; action: (typeof ACTIONS)[number] };
