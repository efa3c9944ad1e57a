import * as vscode from "vscode";
import { showError } from "../ui/messages";

/** By name, without `graftd.`. A command from a menu or a key in the tree is given its row. */
export type Commands = Record<string, (target?: unknown, more?: unknown) => void | Promise<void>>;

export function register(commands: Commands): vscode.Disposable[] {
  return Object.entries(commands).map(([name, run]) =>
    vscode.commands.registerCommand(`graftd.${name}`, async (target?: unknown, more?: unknown) => {
      try {
        await run(target, more);
      } catch (error) {
        showError(error);
      }
    }),
  );
}
