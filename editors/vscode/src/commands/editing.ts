import * as vscode from "vscode";
import { Pin } from "../pin";
import * as paths from "../protocol/paths";
import { byHarm } from "../protocol/notices";
import { counted } from "../protocol/units";
import { Row } from "../tree/rows";
import {
  confirm,
  insisting,
  type Override,
  showDone,
  showNotices,
  withoutLinks,
} from "../ui/messages";
import type { Workbench } from "../workbench";
import type { Commands } from "./registering";

const REPLACE: Override = { kind: "ExistsError", flag: "force", button: "Replace" };

export function editingCommands(bench: Workbench): Commands {
  const { daemon, tree } = bench;
  let clipboard: { rows: Row[]; method: "cp" | "mv" } | undefined;

  const nameOf = ({ session }: { session: string }) => bench.sessions.nameOf(session);

  async function nodes(target: unknown): Promise<Row[]> {
    const rows = await bench.targets.rows(target);
    const found = rows.filter((row) => row.path !== "/");
    if (rows[0] && !found.length) throw new Error(`Select a node of ${nameOf(rows[0])} first.`);
    return found;
  }

  /** An edit names the revision on screen, so it cannot hit a node that has since taken the path. */
  const seen = ({ session, revision }: Row) => ({ session, ifRevision: revision });

  async function underNewName(method: "cp" | "mv", row: Row, suggestion: string): Promise<void> {
    using pin = new Pin(bench, [row]);
    const sibling = (name: string) => paths.inside(paths.parent(pin.path)) + paths.escape(name);
    const isUnchanged = (name: string) => method === "mv" && name === paths.lastName(pin.path);
    const isTaken = async (name: string) =>
      !isUnchanged(name) && (await tree.lookUp(row.session, sibling(name)));
    const name = await vscode.window.showInputBox({
      title: method === "mv" ? "Rename" : "Duplicate",
      prompt: withoutLinks(`A new name for ${pin.path} in ${nameOf(row)}`),
      value: suggestion,
      // Given the name of a directory, `mv` and `cp` would put the node inside it.
      async validateInput(name) {
        if (!name) return "Type a name.";
        return (await isTaken(name)) ? withoutLinks(`${name} already exists here.`) : undefined;
      },
    });
    if (!name || isUnchanged(name)) return;
    await insisting(nameOf(row), () =>
      pin.edit(async (context) => {
        if (await isTaken(name)) throw new Error(`${sibling(name)} has been made meanwhile`);
        return daemon.work(method, { ...context, sources: pin.paths, destination: sibling(name) });
      }),
    );
  }

  async function transfer(method: "cp" | "mv", rows: Row[], target: Row): Promise<boolean> {
    const { session } = target;
    const foreign = rows[0]?.session !== session && bench.sessions.get(rows[0]?.session);
    if (rows.some((row) => row.session !== session) && (!foreign || method === "mv"))
      throw new Error("Nodes can be moved only within one checkpoint. Copy and paste them.");
    if (foreign && foreign.unsaved)
      throw new Error(`A copy is taken from the saved file, so save ${nameOf(foreign)} first.`);
    const directory = (target.entry?.directory ?? true) ? target.path : paths.parent(target.path);
    const arriving = rows.filter(
      ({ path }) =>
        foreign || (path !== "/" && path !== directory && paths.parent(path) !== directory),
    );
    if (!arriving.length) {
      if (method === "cp") for (const row of rows) await duplicate(row);
      return false;
    }
    const ifRevision = bench.sessions.get(session)?.revision;
    const params = {
      session,
      ifRevision,
      sources: arriving.map(({ path }) => (foreign ? paths.inFile(foreign.file, path) : path)),
      destination: paths.inside(directory),
    };
    const name = nameOf(target);
    const result = await insisting(
      name,
      (flags) => daemon.work(method, { ...params, ...flags }),
      REPLACE,
    );
    if (result)
      showDone(
        `${method === "cp" ? "Copied" : "Moved"} ${counted(arriving.length, "node")} to ${directory} in ${name}`,
      );
    return result !== undefined;
  }

  function duplicate(row: Row): Promise<void> {
    return underNewName("cp", row, `${paths.lastName(row.path)}_copy`);
  }

  async function remove(target: unknown, renumber: boolean): Promise<void> {
    const rows = await nodes(target);
    if (!rows[0]) return;
    const params = { ...seen(rows[0]), paths: rows.map((row) => row.path), renumber };
    const next = tree.survivor(rows[0], rows);
    const before = [...bench.view.selection, ...rows, next];
    await insisting(nameOf(rows[0]), () => daemon.work("rm", params));
    showDone(`Deleted ${counted(rows.length, "node")} from ${nameOf(rows[0])}`);
    const hasMovedOn = bench.view.selection.some((row) => !before.includes(row));
    // An edit can take more with it, such as a parameter's mask.
    if (next && !hasMovedOn && (await tree.lookUp(next.session, next.path)))
      await bench.reveal(next.session, next.path, true);
  }

  async function remember(method: "cp" | "mv", target: unknown): Promise<void> {
    const rows = await nodes(target);
    if (!rows[0]) return;
    clipboard = { rows, method };
    void vscode.commands.executeCommand("setContext", "graftd.canPaste", true);
    showDone(
      `${method === "cp" ? "Copied" : "Cut"} ${counted(rows.length, "node")} of ${nameOf(rows[0])}`,
    );
  }

  async function travel(
    method: "undo" | "redo" | "revert",
    button: string,
    target: unknown,
  ): Promise<void> {
    const state = await bench.targets.session(target);
    if (!state) return;
    // What the user agrees to overrule must still be the step that is taken.
    let ifRevision: number | undefined;
    const result = await insisting(
      nameOf(state),
      ({ force }) => {
        if (!force) ifRevision = state.revision;
        return daemon.work(method, {
          session: state.session,
          force,
          ifRevision: force && ifRevision,
        });
      },
      { kind: "ConflictError", flag: "force", button },
    );
    if (result) showDone(`${nameOf(state)}: ${result.effects.join("; ") || "no edits to revert"}`);
  }

  async function setValue(target: unknown): Promise<void> {
    const row = target instanceof Row ? target : (await nodes(target))[0];
    if (row?.entry?.kind !== "value") return;
    using pin = new Pin(bench, [row]);
    const name = nameOf(row);
    const set = (value: string, dryRun: boolean) =>
      pin.edit((context) => daemon.work("set", { ...context, path: pin.path, value, dryRun }));
    const box = {
      title: "Set Value",
      prompt: withoutLinks(`A number, a string or another literal for ${row.path} in ${name}`),
      placeHolder: row.entry.preview ?? undefined,
    };
    let value: string | undefined;
    while ((value = await vscode.window.showInputBox({ ...box, value }))) {
      // Only the daemon knows what the text means. It warns of a change of type.
      const { warnings } = byHarm(await set(value, true));
      if (warnings.length) {
        const question = `${name}: Set ${pin.path} to ${value}?`;
        const detail = `The result would be:\n${warnings.join("\n")}`;
        const chosen = await confirm(question, detail, "Correct It", "Set Anyway");
        if (!chosen) return;
        if (chosen === "Correct It") continue;
      }
      const { notices } = await set(value, false);
      showNotices(
        { notices: notices.filter((notice) => !warnings.includes(notice)), warnings: [] },
        name,
      );
      return showDone(`Set ${pin.path} in ${name}`);
    }
  }

  return {
    async rename(target) {
      const row = target instanceof Row ? target : (await nodes(target))[0];
      if (row && row.path !== "/") await underNewName("mv", row, paths.lastName(row.path));
    },
    async duplicate(target) {
      for (const row of (await nodes(target)).slice(0, 1)) await duplicate(row);
    },
    async move(target) {
      const rows = await nodes(target);
      if (!rows[0]) return;
      using pin = new Pin(bench, [rows[0], ...rows.slice(1)]);
      const value = paths.inside(paths.parent(rows[0].path));
      const typed = await vscode.window.showInputBox({
        title: "Move To",
        prompt: withoutLinks(
          `A directory of ${nameOf(rows[0])}, such as /backbone, which is made if it is missing`,
        ),
        value,
        valueSelection: [value.length, value.length],
      });
      if (!typed || typed === value) return;
      const destination = paths.inside("/" + paths.segments(typed).join("/"));
      await insisting(
        nameOf(rows[0]),
        (flags) =>
          pin.edit((context) =>
            daemon.work("mv", { ...context, sources: pin.paths, destination, ...flags }),
          ),
        REPLACE,
      );
    },
    delete: (target) => remove(target, false),
    deleteLayer: (target) => remove(target, true),
    setValue,
    copy: (target) => remember("cp", target),
    cut: (target) => remember("mv", target),
    async paste(target) {
      const row = await bench.targets.row(target);
      if (!row || !clipboard) return;
      if ((await transfer(clipboard.method, clipboard.rows, row)) && clipboard.method === "mv") {
        clipboard = undefined;
        void vscode.commands.executeCommand("setContext", "graftd.canPaste", false);
      }
    },
    async drop(target, rows) {
      await transfer("mv", rows as Row[], target as Row);
    },
    undo: (target) => travel("undo", "Undo Anyway", target),
    redo: (target) => travel("redo", "Redo Anyway", target),
    revert: (target) => travel("revert", "Revert Anyway", target),
  };
}
