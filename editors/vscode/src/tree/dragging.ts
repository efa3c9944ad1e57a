import * as vscode from "vscode";
import { showError } from "../ui/messages";
import { type Item, More, Row } from "./rows";

const ROWS = "application/vnd.code.tree.graftd.checkpoints";
const FILES = "text/uri-list";

/** Nodes dropped on a node move there. Files dropped on the view are opened. */
export const dragging: vscode.TreeDragAndDropController<Item> = {
  dragMimeTypes: [ROWS],
  dropMimeTypes: [ROWS, FILES],

  handleDrag(source, transfer) {
    transfer.set(ROWS, new vscode.DataTransferItem(source.filter((row) => row instanceof Row)));
  },

  async handleDrop(target, transfer) {
    const rows: unknown = transfer.get(ROWS)?.value;
    if (Array.isArray(rows)) {
      const destination = target instanceof More ? target.parent : target;
      if (destination instanceof Row)
        await vscode.commands.executeCommand("graftd.drop", destination, rows);
      return;
    }
    try {
      for (const line of (await transfer.get(FILES)?.asString())?.split(/\r?\n/) ?? []) {
        if (line) await vscode.commands.executeCommand("graftd.open", vscode.Uri.parse(line, true));
      }
    } catch (error) {
      showError(error);
    }
  },
};
