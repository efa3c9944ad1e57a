import { ResponseError } from "vscode-jsonrpc/node";

/** The classes of protocol/graftd_protocol/errors.py that the editor acts on. */
export type Kind =
  | "CancelledError"
  | "NotFoundError"
  | "ExistsError"
  | "SourceChangedError"
  | "ConflictError"
  | "UnsavedError"
  | "LossyError";

export class MissingExecutable extends Error {
  constructor(executable: string) {
    super(
      `Cannot run "${executable}". Install graftd on the machine that holds the workspace ` +
        `("pip install ." in its source folder), or set graftd.path to its executable.`,
    );
  }
}

/** The error for a step that the user has called off. */
export function cancellation(): Error {
  return new ResponseError(0, "cancelled", { kind: "CancelledError" });
}

export function hasKind(error: unknown, kind: Kind): boolean {
  return error instanceof ResponseError && (error.data as { kind?: string })?.kind === kind;
}

export function messageOf(error: unknown): string {
  return error instanceof Error ? error.message : String(error);
}
