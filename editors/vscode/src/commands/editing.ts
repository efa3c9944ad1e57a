import * as vscode from "vscode";
import { Code } from "../protocol/errors";
import * as paths from "../protocol/paths";
import { counted, fileName } from "../protocol/units";
import { Row } from "../tree/rows";
import { insisting, type Override, showDone, showNotices, withoutLinks } from "../ui/messages";
import type { Workbench } from "../workbench";
import type { Commands } from "./registering";

const REPLACE: Override = { code: Code.exists, flag: "force", button: "Replace" };

export function editingCommands(bench: Workbench): Commands {
  const { daemon, tree } = bench;
  let clipboard: { rows: Row[]; method: "cp" | "mv" } | undefined;

  const nodes = (target: unknown) => bench.rows(target).filter((row) => row.path !== "/");

  /** An edit names the revision on screen, so it cannot hit a node that has since taken the path. */
  const seen = ({ session, revision }: Row) => ({ session, ifRevision: revision });

  async function underNewName(method: "cp" | "mv", row: Row, suggestion: string): Promise<void> {
    const [context, source] = [seen(row), row.path];
    const sibling = (name: string) => paths.inside(paths.parent(source)) + paths.escape(name);
    const isUnchanged = (name: string) => method === "mv" && name === paths.lastName(source);
    const name = await vscode.window.showInputBox({
      title: method === "mv" ? "Rename" : "Duplicate",
      prompt: withoutLinks(`A new name for ${source}`),
      value: suggestion,
      // Given the name of a directory, `mv` and `cp` would put the node inside it.
      async validateInput(name) {
        if (!name) return "Type a name.";
        const isTaken = !isUnchanged(name) && (await tree.lookUp(row.session, sibling(name)));
        return isTaken ? withoutLinks(`${name} already exists here.`) : undefined;
      },
    });
    if (!name || isUnchanged(name)) return;
    showNotices(
      await daemon.work(method, { ...context, sources: [source], destination: sibling(name) }),
    );
  }

  async function transfer(method: "cp" | "mv", rows: Row[], target: Row): Promise<boolean> {
    const { session } = target;
    const foreign = rows[0]?.session !== session && bench.sessions.get(rows[0]?.session);
    if (rows.some((row) => row.session !== session) && (!foreign || method === "mv"))
      throw new Error("Nodes can be moved only within one checkpoint. Copy and paste them.");
    if (foreign && foreign.unsaved)
      throw new Error(
        `A copy is taken from the saved file, so save ${fileName(foreign.file)} first.`,
      );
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
    return (
      (await insisting((flags) => daemon.work(method, { ...params, ...flags }), REPLACE)) !==
      undefined
    );
  }

  function duplicate(row: Row): Promise<void> {
    return underNewName("cp", row, `${paths.lastName(row.path)}_copy`);
  }

  async function remove(target: unknown, renumber: boolean): Promise<void> {
    const rows = nodes(target);
    if (!rows[0]) return;
    const params = { ...seen(rows[0]), paths: rows.map((row) => row.path), renumber };
    const next = tree.survivor(rows[0], rows);
    const before = [...bench.view.selection, ...rows, next];
    showNotices(await daemon.work("rm", params));
    showDone(`Deleted ${counted(rows.length, "node")}`);
    const hasMovedOn = bench.view.selection.some((row) => !before.includes(row));
    // An edit can take more with it, such as a parameter's mask.
    if (next && !hasMovedOn && (await tree.lookUp(next.session, next.path)))
      await bench.reveal(next.session, next.path, true);
  }

  function remember(method: "cp" | "mv", target: unknown): void {
    const rows = nodes(target);
    if (!rows.length) return;
    clipboard = { rows, method };
    void vscode.commands.executeCommand("setContext", "graftd.canPaste", true);
    showDone(`${method === "cp" ? "Copied" : "Cut"} ${counted(rows.length, "node")}`);
  }

  async function travel(
    method: "undo" | "redo" | "revert",
    button: string,
    target: unknown,
  ): Promise<void> {
    const state = await bench.session(target);
    if (!state) return;
    // What the user agrees to overrule must still be the step that is taken.
    let ifRevision: number | undefined;
    const result = await insisting(
      ({ force }) => {
        if (!force) ifRevision = state.revision;
        return daemon.work(method, {
          session: state.session,
          force,
          ifRevision: force && ifRevision,
        });
      },
      { code: Code.conflict, flag: "force", button },
    );
    if (result?.effects.length) showDone(result.effects.join("; "));
  }

  return {
    async rename(target) {
      const row = target instanceof Row ? target : nodes(target)[0];
      if (row && row.path !== "/") await underNewName("mv", row, paths.lastName(row.path));
    },
    async duplicate(target) {
      for (const row of nodes(target).slice(0, 1)) await duplicate(row);
    },
    async move(target) {
      const rows = nodes(target);
      if (!rows[0]) return;
      const params = { ...seen(rows[0]), sources: rows.map((row) => row.path) };
      const value = paths.inside(paths.parent(rows[0].path));
      const typed = await vscode.window.showInputBox({
        title: "Move To",
        prompt: "The path of a directory, such as /backbone, which is made if it is missing",
        value,
        valueSelection: [value.length, value.length],
      });
      if (!typed || typed === value) return;
      const destination = paths.inside("/" + paths.segments(typed).join("/"));
      await insisting((flags) => daemon.work("mv", { ...params, destination, ...flags }), REPLACE);
    },
    delete: (target) => remove(target, false),
    deleteLayer: (target) => remove(target, true),
    async setValue(target) {
      const row = target instanceof Row ? target : nodes(target)[0];
      if (row?.entry?.kind !== "value") return;
      const params = { ...seen(row), path: row.path };
      const value = await vscode.window.showInputBox({
        title: "Set Value",
        prompt: withoutLinks(`A number, a string or another literal for ${row.path}`),
        placeHolder: row.entry.preview ?? undefined,
      });
      if (value) showNotices(await daemon.work("set", { ...params, value }));
    },
    copy: (target) => remember("cp", target),
    cut: (target) => remember("mv", target),
    async paste(target) {
      const row = await bench.row(target);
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
