import { dirname, isAbsolute } from "node:path";
import * as vscode from "vscode";
import { executable } from "../daemon";
import type { SessionState } from "../protocol/bindings";
import { Code } from "../protocol/errors";
import { counted, fileName, formatSize } from "../protocol/units";
import { insisting, showDone, showNotices, withoutLinks } from "../ui/messages";
import type { Workbench } from "../workbench";
import type { Commands } from "./registering";

/** Commands about a session itself, and about the daemon. */
export function sharingCommands(bench: Workbench): Commands {
  const { daemon, sessions, tree } = bench;

  async function offerReload({ session, file }: SessionState): Promise<void> {
    const text = `${fileName(file)} has changed on disk. Reloading replays your unsaved edits on the new file.`;
    if (await vscode.window.showWarningMessage(withoutLinks(text), "Reload")) {
      await vscode.commands.executeCommand("graftd.reload", tree.at(session, "/"));
    }
  }
  sessions.onDidChangeFile(offerReload);

  async function forcibly(
    method: "reload" | "close",
    code: number,
    button: string,
    target: unknown,
  ): Promise<void> {
    const session = (await bench.session(target))?.session;
    if (!session) return;
    await insisting(({ force }) => daemon.work(method, { session, force }), {
      code,
      flag: "force",
      button,
    });
  }

  return {
    reload: (target) => forcibly("reload", Code.conflict, "Drop the Conflicting Edits", target),
    close: (target) => forcibly("close", Code.unsaved, "Drop the Edits", target),
    async load(target) {
      const row = await bench.row(target);
      if (!row) return;
      const to = await vscode.window.showInputBox({
        title: `Load ${row.path}`,
        prompt: "cpu for shared memory, or a GPU such as cuda:0",
        value: "cpu",
      });
      if (!to) return;
      const loaded = await daemon.work("load", {
        session: row.session,
        path: row.path,
        to: to.trim(),
      });
      showNotices(loaded);
      showDone(`Loaded ${counted(loaded.tensors, "tensor")}, ${formatSize(loaded.bytes)}`);
    },
    async unload(target) {
      const row = await bench.row(target);
      if (row) showNotices(await daemon.work("unload", { session: row.session, path: row.path }));
    },
    async terminal(target) {
      const file = (await bench.session(target))?.file;
      if (!file) return;
      const cwd = isAbsolute(file) ? dirname(file) : undefined;
      const iconPath = new vscode.ThemeIcon("database");
      vscode.window
        .createTerminal({
          name: fileName(file),
          shellPath: executable(),
          shellArgs: [file],
          cwd,
          iconPath,
        })
        .show();
    },
    async refresh() {
      await daemon.connect();
      tree.refresh();
    },
    async setPath() {
      await vscode.commands.executeCommand("workbench.action.openSettings", "graftd.path");
    },
  };
}
