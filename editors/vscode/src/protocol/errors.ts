import { ResponseError } from "vscode-jsonrpc/node";

/** The codes of protocol/graftd_protocol/errors.py that the editor acts on. */
export const Code = {
  cancelled: -32800,
  notFound: 1001,
  exists: 1002,
  sourceChanged: 1006,
  conflict: 1007,
  unsaved: 1008,
  lossy: 1009,
} as const;

export class MissingExecutable extends Error {
  constructor(executable: string) {
    super(
      `Cannot run "${executable}". Install graftd on the machine that holds the workspace ` +
        `("pip install ." in its source folder), or set graftd.path to its executable.`,
    );
  }
}

export function hasCode(error: unknown, ...codes: number[]): boolean {
  return error instanceof ResponseError && codes.includes(error.code);
}

export function messageOf(error: unknown): string {
  return error instanceof Error ? error.message : String(error);
}
