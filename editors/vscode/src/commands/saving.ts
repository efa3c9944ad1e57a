import { statSync } from "node:fs";
import { dirname, isAbsolute, join, parse } from "node:path";
import * as vscode from "vscode";
import type { SessionState, Written } from "../protocol/bindings";
import { lastName } from "../protocol/paths";
import { fileName, formatSize } from "../protocol/units";
import { insisting, type Override, showDone } from "../ui/messages";
import type { Workbench } from "../workbench";
import type { Commands } from "./registering";

const LOSSY: Override = { kind: "LossyError", flag: "lossy", button: "Leave Them Out" };
// The file dialog's own question is no consent to this, since `force` overrules more than it asked.
const OVERWRITE: Override = { kind: "ExistsError", flag: "force", button: "Overwrite" };
const KEEP = "Keep the dtypes";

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
): Promise<string | undefined> {
  const suffix = isFolder ? "-copy" : ".safetensors";
  const defaultUri = isAbsolute(state.file)
    ? vscode.Uri.file(avoidingFolders(join(dirname(state.file), name), suffix))
    : undefined;
  const path = (await vscode.window.showSaveDialog({ title, defaultUri }))?.fsPath;
  return path && isFolder ? path + "/" : path;
}

export function savingCommands(bench: Workbench): Commands {
  const { daemon, sessions } = bench;

  function report(what: string, written: Written | undefined): void {
    if (written)
      showDone(`${what} ${sessions.nameOfFile(written.file)}, ${formatSize(written.bytes)}`);
  }

  const outdated = (session: string): Override => ({
    kind: "SourceChangedError",
    flag: "force",
    button: "Overwrite",
    instead: {
      question: "The file has changed on disk.",
      button: "Reload",
      run: () => vscode.commands.executeCommand("graftd.reload", bench.tree.at(session, "/")),
    },
  });

  async function saveAs(target: unknown, isFolder: boolean): Promise<void> {
    const state = await bench.targets.session(target);
    if (!state) return;
    const name = fileName(state.file);
    const suggestion = isFolder && !isDirectory(state.file) ? parse(name).name : name;
    const checkpoint = sessions.nameOf(state.session);
    const destination = await chooseDestination(
      state,
      suggestion,
      `Save ${checkpoint} As`,
      isFolder,
    );
    if (!destination) return;
    const params = { session: state.session, destination };
    const saved = await insisting(
      checkpoint,
      (flags) => daemon.work("save", { ...params, ...flags }),
      OVERWRITE,
      outdated(state.session),
      LOSSY,
    );
    report(`Saved ${checkpoint} as`, saved);
    if (saved) await vscode.commands.executeCommand("graftd.open", vscode.Uri.file(saved.file));
  }

  async function exportTo(target: unknown, isFolder: boolean): Promise<void> {
    const row = await bench.targets.row(target);
    const state = sessions.get(row?.session);
    if (!row || !state) return;
    const checkpoint = sessions.nameOf(row.session);
    const dtype = await vscode.window.showQuickPick([KEEP, "bfloat16", "float16", "float32"], {
      title: `Export ${row.path} of ${checkpoint}`,
      placeHolder: "Convert the floating-point tensors?",
    });
    if (!dtype) return;
    const name = lastName(row.path).replace(/[^\w-]/g, "_") || "weights";
    const destination = await chooseDestination(
      state,
      isFolder ? name : `${name}.safetensors`,
      `Export from ${checkpoint} To`,
      isFolder,
    );
    if (!destination) return;
    const params = {
      session: row.session,
      path: row.path,
      destination,
      dtype: dtype === KEEP ? null : dtype,
    };
    report(
      `Exported ${row.path} of ${checkpoint} to`,
      await insisting(
        checkpoint,
        (flags) => daemon.work("export", { ...params, ...flags }),
        OVERWRITE,
        outdated(row.session),
        LOSSY,
      ),
    );
  }

  return {
    async save(target) {
      const session = (await bench.targets.session(target))?.session;
      if (!session) return;
      const checkpoint = sessions.nameOf(session);
      const { unsaved, stale } = await daemon.read("status", { session });
      if (!unsaved && !stale) return showDone(`${checkpoint} has no edits to save`);
      report(
        "Saved",
        await insisting(
          checkpoint,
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
