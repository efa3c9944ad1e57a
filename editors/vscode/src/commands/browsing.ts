import { dirname } from "node:path";
import * as vscode from "vscode";
import type { Panels } from "../pages/panels";
import type { SessionState } from "../protocol/bindings";
import { inFile } from "../protocol/paths";
import { counted } from "../protocol/units";
import { PAGE, Row, Waiting } from "../tree/rows";
import { showDone, withoutIcons } from "../ui/messages";
import type { Workbench } from "../workbench";
import { pickNode } from "./finding";
import type { Commands } from "./registering";

async function choose(
  title: string,
  isFolder: boolean,
  near?: string,
): Promise<string | undefined> {
  const defaultUri = near?.startsWith("/") ? vscode.Uri.file(dirname(near)) : undefined;
  const options = { title, defaultUri, canSelectFiles: !isFolder, canSelectFolders: isFolder };
  return (await vscode.window.showOpenDialog(options))?.[0]?.fsPath;
}

export function browsingCommands(bench: Workbench, panels: Panels): Commands {
  const { sessions, tree } = bench;

  async function open(target: unknown, isFolder: boolean): Promise<void> {
    let file;
    if (target instanceof Waiting) file = target.edits.file;
    else if (target instanceof vscode.Uri) file = target.fsPath;
    else file = await choose("Open Checkpoint", isFolder);
    if (!file) return;
    const session = await sessions.open(file);
    panels.inspect(session, "/");
    await bench.reveal(session, "/", true);
  }

  async function chooseOther(state: SessionState): Promise<string | undefined> {
    const title = "Compare With";
    const opened = sessions.all.filter(({ session }) => session !== state.session);
    const chosen = await vscode.window.showQuickPick(
      [
        { label: "$(file) A file...", path: () => choose(title, false, state.file) },
        { label: "$(folder) A model folder...", path: () => choose(title, true, state.file) },
        ...opened.map(({ session, file }) => ({
          label: `$(database) ${withoutIcons(sessions.nameOf(session))}`,
          description: "as it is on disk",
          path: () => file,
        })),
      ],
      { title: `Compare ${sessions.nameOf(state.session)}` },
    );
    return chosen?.path();
  }

  return {
    open: (target) => open(target, false),
    openFolder: (target) => open(target, true),
    async inspect(target) {
      const row = await bench.targets.row(target);
      if (row) panels.inspect(row.session, row.path);
    },
    async status(target) {
      const state = await bench.targets.session(target);
      if (state) panels.inspect(state.session, "/");
    },
    async showMore(row) {
      if (!(row instanceof Row)) return;
      const listed = row.limit;
      row.limit += PAGE;
      const first = (await tree.getChildren(row))[listed];
      tree.refresh(row);
      if (first instanceof Row) await bench.reveal(first.session, first.path, true);
    },
    async find(target) {
      const state = await bench.targets.session(target);
      const entry = state && (await pickNode(bench, state.session));
      if (!state || !entry) return;
      if (entry.kind !== "directory") panels.inspect(state.session, entry.path);
      await bench.reveal(state.session, entry.path, true);
    },
    async copyPath(target) {
      const lines = (await bench.targets.rows(target)).map(({ session, path }) =>
        path === "/" ? sessions.get(session)?.file : path,
      );
      if (!lines.length) return;
      await vscode.env.clipboard.writeText(lines.join("\n"));
      showDone(`Copied ${counted(lines.length, "path")}`);
    },
    async check(target) {
      const state = await bench.targets.session(target);
      if (state) panels.report(state.session, { kind: "check" });
    },
    async showChanges(target) {
      const state = await bench.targets.session(target);
      if (state) panels.report(state.session, { kind: "diff", other: null });
    },
    async compare(target) {
      const state = await bench.targets.session(target);
      const file = state && (await chooseOther(state));
      if (state && file) panels.report(state.session, { kind: "diff", other: inFile(file, "/") });
    },
  };
}
