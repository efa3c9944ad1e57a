import * as vscode from "vscode";
import { counted } from "../protocol/units";
import type { Workbench } from "../workbench";
import { withoutIcons } from "./messages";

/** The current checkpoint's unsaved edits and other clients. */
export function createStatusBar(bench: Workbench): vscode.Disposable {
  const { daemon, sessions } = bench;
  const item = vscode.window.createStatusBarItem("graftd.status", vscode.StatusBarAlignment.Left);
  item.name = "graftd";

  function update(): void {
    const state = bench.targets.current();
    if (!state || daemon.state === "stopped") return item.hide();
    const others = daemon.state === "ready" ? sessions.others(state) : [];
    const parts = [`$(database) ${withoutIcons(sessions.nameOf(state.session))}`];
    if (daemon.state !== "ready") parts.push("$(debug-disconnect) not connected");
    if (state.unsaved) parts.push(`$(circle-filled) ${counted(state.unsaved, "unsaved edit")}`);
    if (others.length) parts.push(`$(organization) ${counted(others.length, "other client")}`);
    item.text = parts.join("  ");
    item.tooltip = [
      state.file,
      ...others.map(({ author, program }) => `${author} (${program})`),
    ].join("\n");
    const row = bench.tree.at(state.session, "/");
    item.command = { command: "graftd.status", title: "Show Summary", arguments: [row] };
    item.show();
  }

  const events: vscode.Event<unknown>[] = [
    daemon.onDidChangeState,
    sessions.onDidChangeList,
    sessions.onDidEdit,
    bench.targets.onDidChange,
  ];
  return vscode.Disposable.from(item, ...events.map((event) => event(update)));
}
