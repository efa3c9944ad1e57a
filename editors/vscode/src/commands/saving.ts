import { statSync } from "node:fs";
import { dirname, isAbsolute, join, parse } from "node:path";
import * as vscode from "vscode";
import type { ResultOf, SessionState, Written } from "../protocol/bindings";
import { lastName } from "../protocol/paths";
import { counted, fileName, formatCount, formatSize } from "../protocol/units";
import { Row } from "../tree/rows";
import {
  insisting,
  type Override,
  showDone,
  showError,
  showNotices,
  withoutLinks,
} from "../ui/messages";
import type { Workbench } from "../workbench";
import { choose } from "./browsing";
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
  state: Pick<SessionState, "file">,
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

async function reportSalvage(checkpoint: string, salvaged: ResultOf<"salvage">): Promise<void> {
  const { rescued, unverified, lost } = salvaged;
  const doubt = unverified ? `, ${formatCount(unverified)} with no checksum to verify` : "";
  const outcome = `rescued ${counted(rescued, "tensor")}${doubt}`;
  if (!lost.length) return showNotices({ notices: [outcome], warnings: [] }, checkpoint);
  const warning = withoutLinks(`${checkpoint}: ${outcome}; lost ${formatCount(lost.length)}`);
  if (!(await vscode.window.showWarningMessage(warning, "List the Lost"))) return;
  const content = lost.map(({ path, reason }) => `${path}: ${reason}\n`).join("");
  await vscode.window.showTextDocument(await vscode.workspace.openTextDocument({ content }));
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
      detail: "Reload replays your edits on the new file. Overwrite replaces it.",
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

  /** Takes an open checkpoint, or a file that may not open. */
  async function salvage(target: unknown): Promise<void> {
    const state = target instanceof Row ? sessions.get(target.session) : undefined;
    const file =
      target instanceof vscode.Uri
        ? target.fsPath
        : (state?.file ?? (await choose("Salvage", false)));
    if (!file) return;
    const [{ name, ext }, isFolder] = [parse(file), isDirectory(file)];
    const suggestion = isFolder ? `${name}${ext}-salvaged` : `${name}-salvaged${ext}`;
    const checkpoint = sessions.nameOfFile(file);
    const destination = await chooseDestination(
      { file },
      suggestion,
      `Salvage ${checkpoint} To`,
      isFolder,
    );
    if (!destination) return;
    const params = { ...(state ? { session: state.session } : { file }), destination };
    const saved = await insisting(
      checkpoint,
      (flags) => daemon.work("salvage", { ...params, ...flags }),
      OVERWRITE,
      LOSSY,
    );
    if (!saved) return;
    reportSalvage(checkpoint, saved).catch(showError);
    await vscode.commands.executeCommand("graftd.open", vscode.Uri.file(saved.file));
  }

  return {
    salvage,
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
