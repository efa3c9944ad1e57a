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

/** What to compare with, as `diff` takes it. Null is the saved file, and undefined no choice. */
type Other = string | null | undefined;

export async function choose(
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

  async function chooseOther(state: SessionState, at: string): Promise<Other> {
    const whole = (file?: string) => file && inFile(file, "/");
    const browse = async (isFolder: boolean) =>
      whole(await choose("Compare With", isFolder, state.file));
    const opened = sessions.all.filter(({ session }) => session !== state.session);
    const choices: { label: string; description?: string; other: () => Other | Promise<Other> }[] =
      [
        { label: "$(file) A file...", other: () => browse(false) },
        { label: "$(folder) A model folder...", other: () => browse(true) },
        ...opened.map(({ session, file }) => ({
          label: `$(database) ${withoutIcons(sessions.nameOf(session))}`,
          description: "as it is on disk",
          other: () => whole(file),
        })),
      ];
    if (at !== "/")
      choices.push(
        { label: "$(history) The saved file", other: () => null },
        {
          label: "$(list-tree) Another node of this checkpoint...",
          async other() {
            const entry = await pickNode(bench, state.session, "Compare with a node");
            return entry && inFile("", entry.path);
          },
        },
      );
    const title = `Compare ${at === "/" ? "" : `${at} of `}${sessions.nameOf(state.session)}`;
    return (await vscode.window.showQuickPick(choices, { title }))?.other();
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
      if (bench.targets.findOnPage(target)) return;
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
      if (state) panels.report(state.session, { kind: "diff", other: null, path: "/" });
    },
    async compare(target) {
      const state = await bench.targets.session(target);
      if (!state) return;
      const path = target instanceof Row ? target.path : "/";
      const other = await chooseOther(state, path);
      if (other !== undefined) panels.report(state.session, { kind: "diff", other, path });
    },
    async evaluate(target) {
      const state = await bench.targets.session(target);
      if (state) panels.report(state.session, { kind: "eval" });
    },
    // The Explorer gives the clicked file, and then all that are selected.
    async openRun(target, selected) {
      const uris = [Array.isArray(selected) ? selected : target].flat();
      const run = uris.filter((uri) => uri instanceof vscode.Uri).map((uri) => uri.fsPath);
      const folder = run.length ? undefined : await choose("Open Training Run", true);
      if (folder) run.push(folder);
      if (run.length) panels.report(undefined, { kind: "run", run });
    },
  };
}
