import { statSync } from "node:fs";
import { dirname, isAbsolute, join, parse } from "node:path";
import * as vscode from "vscode";
import type { SessionState, Written } from "../protocol/bindings";
import { Code } from "../protocol/errors";
import { lastName } from "../protocol/paths";
import { fileName, formatSize } from "../protocol/units";
import { insisting, type Override, showDone } from "../ui/messages";
import type { Workbench } from "../workbench";
import type { Commands } from "./registering";

const LOSSY: Override = { code: Code.lossy, flag: "lossy", button: "Leave Them Out" };
const OVERWRITE: Override = { code: Code.exists, flag: "force", button: "Overwrite" };
const KEEP = "Keep the dtypes";

interface Destination {
  destination: string;
  overwrite: Override;
}

function isDirectory(path: string): boolean {
  return statSync(path, { throwIfNoEntry: false })?.isDirectory() === true;
}

/** Given a folder that exists, the dialog would open inside it and suggest nothing. */
function avoidingFolders(path: string, suffix: string): string {
  return isDirectory(path) ? avoidingFolders(path + suffix, suffix) : path;
}

async function chooseDestination(
  state: SessionState,
  name: string,
  title: string,
  isFolder: boolean,
): Promise<Destination | undefined> {
  const suffix = isFolder ? "-copy" : ".safetensors";
  const defaultUri = isAbsolute(state.file)
    ? vscode.Uri.file(avoidingFolders(join(dirname(state.file), name), suffix))
    : undefined;
  const path = (await vscode.window.showSaveDialog({ title, defaultUri }))?.fsPath;
  if (!path) return undefined;
  // The dialog has asked about a file that was there. It knows nothing of a folder's contents.
  const wasAsked = !isFolder && statSync(path, { throwIfNoEntry: false })?.isFile() === true;
  return {
    destination: isFolder ? path + "/" : path,
    overwrite: { ...OVERWRITE, isGranted: () => wasAsked },
  };
}

function report(written: Written | undefined): void {
  if (written) showDone(`Wrote ${formatSize(written.bytes)} to ${fileName(written.file)}`);
}

export function savingCommands(bench: Workbench): Commands {
  const { daemon, sessions } = bench;

  const outdated = (session: string): Override => ({
    code: Code.sourceChanged,
    flag: "force",
    button: "Overwrite",
    instead: {
      question: "The file has changed on disk.",
      button: "Reload",
      run: () => vscode.commands.executeCommand("graftd.reload", bench.tree.at(session, "/")),
    },
  });

  async function saveAs(target: unknown, isFolder: boolean): Promise<void> {
    const state = await bench.session(target);
    if (!state) return;
    const name = fileName(state.file);
    const suggestion = isFolder && !isDirectory(state.file) ? parse(name).name : name;
    const chosen = await chooseDestination(state, suggestion, "Save Checkpoint As", isFolder);
    if (!chosen) return;
    const params = { session: state.session, destination: chosen.destination };
    const saved = await insisting(
      (flags) => daemon.work("save", { ...params, ...flags }),
      chosen.overwrite,
      outdated(state.session),
      LOSSY,
    );
    report(saved);
    if (saved) await vscode.commands.executeCommand("graftd.open", vscode.Uri.file(saved.file));
  }

  async function exportTo(target: unknown, isFolder: boolean): Promise<void> {
    const row = await bench.row(target);
    const state = sessions.get(row?.session);
    if (!row || !state) return;
    const dtype = await vscode.window.showQuickPick([KEEP, "bfloat16", "float16", "float32"], {
      title: `Export ${row.path}`,
      placeHolder: "Convert the floating-point tensors?",
    });
    if (!dtype) return;
    const name = lastName(row.path).replace(/[^\w-]/g, "_") || "weights";
    const chosen = await chooseDestination(
      state,
      isFolder ? name : `${name}.safetensors`,
      "Export To",
      isFolder,
    );
    if (!chosen) return;
    const params = {
      session: row.session,
      path: row.path,
      destination: chosen.destination,
      dtype: dtype === KEEP ? null : dtype,
    };
    report(
      await insisting(
        (flags) => daemon.work("export", { ...params, ...flags }),
        chosen.overwrite,
        LOSSY,
      ),
    );
  }

  return {
    async save(target) {
      const session = (await bench.session(target))?.session;
      if (!session) return;
      const { unsaved, stale } = await daemon.read("status", { session });
      if (!unsaved && !stale) return showDone("There are no edits to save");
      report(
        await insisting(
          (flags) => daemon.work("save", { session, ...flags }),
          outdated(session),
          OVERWRITE,
          LOSSY,
        ),
      );
    },
    saveAs: (target) => saveAs(target, false),
    saveAsFolder: (target) => saveAs(target, true),
    export: (target) => exportTo(target, false),
    exportAsFolder: (target) => exportTo(target, true),
  };
}
