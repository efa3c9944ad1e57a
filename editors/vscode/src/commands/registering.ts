import * as vscode from "vscode";
import { showError } from "../ui/messages";
import type { Workbench } from "../workbench";

/** By name, without `graftd.`. A command from a menu or a key in the tree is given its row. */
export type Commands = Record<string, (target?: unknown, more?: unknown) => void | Promise<void>>;

const IN_VIEW = ["save", "saveAs", "undo", "redo", "find"];

/** `view.NAME` is NAME for the view's keys and title buttons, which point at no row for certain. */
export function viewCommands({ targets, tree }: Workbench): Commands {
  const inView = (name: string) => async (cursor: unknown) => {
    const state = await targets.sessionInView(cursor);
    if (state) await vscode.commands.executeCommand(`graftd.${name}`, tree.at(state.session, "/"));
  };
  return Object.fromEntries(IN_VIEW.map((name) => [`view.${name}`, inView(name)]));
}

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
