import * as vscode from "vscode";
import { browsingCommands } from "./commands/browsing";
import { editingCommands } from "./commands/editing";
import { register, viewCommands } from "./commands/registering";
import { savingCommands } from "./commands/saving";
import { sharingCommands } from "./commands/sharing";
import { PAGE_TYPE, Panels } from "./pages/panels";
import { keepConnected } from "./reconnecting";
import { unsavedMarks } from "./tree/appearance";
import { showError } from "./ui/messages";
import { createStatusBar } from "./ui/statusBar";
import { Workbench } from "./workbench";

export function activate(context: vscode.ExtensionContext): void {
  const bench = new Workbench(context.workspaceState);
  const panels = new Panels(bench, context.extensionUri);
  context.subscriptions.push(
    keepConnected(bench.daemon, bench.sessions),
    bench,
    createStatusBar(bench),
    vscode.window.registerFileDecorationProvider(unsavedMarks),
    vscode.window.registerWebviewPanelSerializer(PAGE_TYPE, panels),
    ...["graftd.checkpoint", "graftd.anyFile"].map((type) =>
      vscode.window.registerCustomEditorProvider(type, panels),
    ),
    ...[
      browsingCommands(bench, panels),
      editingCommands(bench),
      savingCommands(bench),
      sharingCommands(bench),
      viewCommands(bench),
    ].flatMap(register),
    vscode.workspace.onDidChangeConfiguration((change) => {
      if (change.affectsConfiguration("graftd.showHidden")) bench.tree.refresh();
      // The view shows a failure. A notification for each half-typed path would be noise.
      if (change.affectsConfiguration("graftd.path")) bench.daemon.connect().catch(() => undefined);
    }),
  );
  bench.daemon.connect().catch(showError);
}
