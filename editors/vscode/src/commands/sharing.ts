import { dirname, isAbsolute } from "node:path";
import * as vscode from "vscode";
import { executable } from "../daemon";
import type { SessionState } from "../protocol/bindings";
import type { Kind } from "../protocol/errors";
import { counted, formatSize } from "../protocol/units";
import { insisting, showDone, showNotices, withoutLinks } from "../ui/messages";
import type { Workbench } from "../workbench";
import type { Commands } from "./registering";

/** Commands about a session itself, and about the daemon. */
export function sharingCommands(bench: Workbench): Commands {
  const { daemon, sessions, tree } = bench;

  async function offerReload({ session }: SessionState): Promise<void> {
    const text = `${sessions.nameOf(session)} has changed on disk. Reloading replays your unsaved edits on the new file.`;
    if (await vscode.window.showWarningMessage(withoutLinks(text), "Reload")) {
      await vscode.commands.executeCommand("graftd.reload", tree.at(session, "/"));
    }
  }
  sessions.onDidChangeFile(offerReload);

  async function forcibly(
    method: "reload" | "close",
    kind: Kind,
    button: string,
    target: unknown,
  ): Promise<void> {
    const session = (await bench.targets.session(target))?.session;
    if (!session) return;
    const name = sessions.nameOf(session);
    const result = await insisting(name, ({ force }) => daemon.work(method, { session, force }), {
      kind,
      flag: "force",
      button,
    });
    if (result) showDone(`${method === "close" ? "Closed" : "Reloaded"} ${name}`);
  }

  return {
    reload: (target) => forcibly("reload", "ConflictError", "Drop the Conflicting Edits", target),
    close: (target) => forcibly("close", "UnsavedError", "Drop the Edits", target),
    async load(target) {
      const row = await bench.targets.row(target);
      if (!row) return;
      const name = sessions.nameOf(row.session);
      const to = await vscode.window.showInputBox({
        title: `Load ${row.path} of ${name}`,
        prompt: "cpu for shared memory, or a GPU such as cuda:0",
        value: "cpu",
      });
      if (!to) return;
      const loaded = await daemon.work("load", {
        session: row.session,
        path: row.path,
        to: to.trim(),
      });
      showNotices(loaded, name);
      showDone(
        `Loaded ${counted(loaded.tensors, "tensor")} of ${name}, ${formatSize(loaded.bytes)}`,
      );
    },
    async unload(target) {
      const row = await bench.targets.row(target);
      if (!row) return;
      const name = sessions.nameOf(row.session);
      showNotices(await daemon.work("unload", { session: row.session, path: row.path }), name);
      showDone(`Unloaded ${row.path} of ${name}`);
    },
    async terminal(target) {
      const file = (await bench.targets.session(target))?.file;
      if (!file) return;
      const cwd = isAbsolute(file) ? dirname(file) : undefined;
      const iconPath = new vscode.ThemeIcon("database");
      vscode.window
        .createTerminal({
          name: sessions.nameOfFile(file),
          shellPath: executable(),
          shellArgs: [file],
          cwd,
          iconPath,
        })
        .show();
    },
    async refresh() {
      await sessions.refresh();
      tree.refresh();
    },
    async setPath() {
      const settings = vscode.workspace.getConfiguration("graftd");
      const path = await vscode.window.showInputBox({
        title: "Set the Path of graftd",
        prompt: "The executable on the workspace's machine, such as ~/graftd/.venv/bin/graftd",
        value: settings.get<string>("path"),
        ignoreFocusOut: true,
      });
      if (!path) return;
      await settings.update("path", path.trim(), vscode.ConfigurationTarget.Global);
      await daemon.connect();
    },
  };
}
