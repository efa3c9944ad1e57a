import * as vscode from "vscode";
import type { Entry, SessionState } from "../protocol/bindings";
import { counted, formatCount, formatShape, formatSize } from "../protocol/units";
import { type More, PAGE, type Row, type Waiting } from "./rows";

const { None, Collapsed, Expanded } = vscode.TreeItemCollapsibleState;
const UNSAVED = vscode.Uri.from({ scheme: "graftd", path: "/unsaved" });

export const unsavedMarks: vscode.FileDecorationProvider = {
  provideFileDecoration: (uri) =>
    uri.scheme === UNSAVED.scheme
      ? new vscode.FileDecoration("M", "Unsaved", new vscode.ThemeColor("graftd.unsavedForeground"))
      : undefined,
};

function icon(name: string, colour?: string): vscode.ThemeIcon {
  return new vscode.ThemeIcon(name, colour ? new vscode.ThemeColor(colour) : undefined);
}

export function iconOf(entry: Entry): vscode.ThemeIcon {
  if (entry.kind === "tensor") return icon("table", "charts.blue");
  if (entry.kind === "directory")
    return icon(/^(list|tuple)$/.test(entry.type ?? "") ? "symbol-array" : "symbol-namespace");
  if (entry.op) return icon("symbol-operator", "charts.purple");
  if (entry.type === "str") return icon("symbol-string", "charts.green");
  return icon(
    /^(int|float)/.test(entry.type ?? "") ? "symbol-numeric" : "symbol-constant",
    "charts.green",
  );
}

export function factsOf(entry: Entry): string {
  const size = entry.bytes ? formatSize(entry.bytes) : "";
  const facts =
    entry.kind === "tensor"
      ? [`${entry.dtype} ${formatShape(entry.shape ?? [])}`, size, entry.device, entry.type]
      : [entry.preview ?? counted(entry.children ?? 0, "entry"), size];
  const { scheme, shape } = entry.quantized ?? {};
  if (scheme && shape) facts[0] = `${scheme} ${formatShape(shape)}`;
  return [...facts, entry.resident && `resident on ${entry.resident}`, entry.note]
    .filter(Boolean)
    .join(" · ");
}

function itemOf(
  row: Row,
  label: string,
  isDirectory: boolean,
  isUnsaved: boolean,
): vscode.TreeItem {
  const item = new vscode.TreeItem(
    label,
    isDirectory ? (row.isExpanded ? Expanded : Collapsed) : None,
  );
  item.id = row.id;
  item.resourceUri = isUnsaved ? UNSAVED : undefined;
  return item;
}

export function sessionItem(row: Row, state: SessionState, name: string): vscode.TreeItem {
  const item = itemOf(row, name, true, state.unsaved > 0);
  const facts = [
    state.format,
    ...state.resident.map(({ bytes, device }) => `${formatSize(bytes)} on ${device}`),
  ];
  if (state.unsaved) facts.push(counted(state.unsaved, "unsaved edit"));
  item.description = facts.join(" · ");
  item.tooltip = `${state.file}\n${item.description}`;
  item.accessibilityInformation = { label: `${name}, ${item.description}` };
  item.iconPath = icon("database");
  item.contextValue = state.unsaved ? "session.unsaved" : "session";
  return item;
}

export function waitingItem(waiting: Waiting, name: string): vscode.TreeItem {
  const { file, unsaved, host, editing } = waiting.edits;
  const item = new vscode.TreeItem(name);
  const facts = [`${counted(unsaved, "edit")} to recover`];
  if (host) facts.push(editing ? `may be open on ${host}` : `made on ${host}`);
  item.description = facts.join(" · ");
  item.tooltip = `${file}\n${item.description}\nClick to open the file with its unsaved edits.`;
  item.accessibilityInformation = { label: `${name}, ${item.description}` };
  item.resourceUri = UNSAVED;
  item.iconPath = icon("history", "graftd.unsavedForeground");
  item.command = { command: "graftd.open", title: "Recover", arguments: [waiting] };
  return item;
}

export function nodeItem(row: Row, entry: Entry): vscode.TreeItem {
  const name = entry.name || '""';
  const item = itemOf(row, name, entry.directory && entry.children !== 0, entry.changed ?? false);
  item.description = factsOf(entry);
  const parameters = entry.parameters && counted(entry.parameters, "parameter");
  item.tooltip = [entry.path, entry.type, item.description, parameters].filter(Boolean).join("\n");
  item.accessibilityInformation = {
    label: `${name}, ${item.description}${entry.changed ? ", unsaved" : ""}`,
  };
  item.iconPath = iconOf(entry);
  const isNumbered = entry.kind !== "value" && /^\d+$/.test(name);
  item.contextValue = `node.${entry.kind}${isNumbered ? ".numbered" : ""}`;
  // Without a command, a click anywhere on a directory expands it.
  if (entry.kind !== "directory")
    item.command = { command: "graftd.inspect", title: "Inspect", arguments: [row] };
  return item;
}

export function moreItem(more: More): vscode.TreeItem {
  const item = new vscode.TreeItem(`Show ${Math.min(more.count, PAGE)} more`);
  item.id = `${more.parent.id} more ${more.parent.limit}`;
  item.description = `${formatCount(more.count)} not shown`;
  item.iconPath = icon("ellipsis");
  item.command = { command: "graftd.showMore", title: "Show More", arguments: [more.parent] };
  return item;
}
