import type { ACTIONS } from "../src/pages/messages";
import type { Entry, Share, Status } from "../src/protocol/bindings";
import { counted, formatCount, formatShape, formatSize } from "../src/protocol/units";
import {
  button,
  type Child,
  element,
  figures,
  header,
  link,
  notices,
  section,
  table,
} from "./elements";
import { ask, send } from "./host";

const MOST_ENTRIES = 30;

function bar(part: number, whole: number): HTMLElement {
  const filled = element("span", "");
  filled.style.width = `${whole ? Math.min((100 * part) / whole, 100) : 0}%`;
  return element("span", "share", filled);
}

function shares(heading: string, all: Share[]): Child {
  const whole = all.reduce((sum, share) => sum + share.bytes, 0);
  const cells = (share: Share) => [
    share.name,
    formatCount(share.tensors),
    formatCount(share.parameters),
    formatSize(share.bytes),
    bar(share.bytes, whole),
  ];
  return (
    all.length > 0 &&
    section(`By ${heading}`, table([heading, ">tensors", ">parameters", ">size", ""], all, cells))
  );
}

function contents(entries: Entry[], total: number, bytes: number): HTMLElement {
  const whole = Math.max(
    bytes,
    entries.reduce((sum, entry) => sum + (entry.bytes ?? 0), 0),
  );
  const cells = (entry: Entry) => [
    link(entry.path, entry.name || '""'),
    entry.shape
      ? `${entry.dtype} ${formatShape(entry.shape)}`
      : (entry.preview ?? counted(entry.children ?? 0, "entry")),
    entry.parameters ? formatCount(entry.parameters) : "",
    entry.bytes ? formatSize(entry.bytes) : "",
    entry.bytes ? bar(entry.bytes, whole) : "",
  ];
  const rest =
    total > entries.length &&
    element("p", "muted", `and ${formatCount(total - entries.length)} more, in the tree`);
  return section(
    "Contents",
    table(["name", "holds", ">parameters", ">size", ""], entries, cells),
    rest,
  );
}

function toolbar({ unsaved, stale }: Status): HTMLElement {
  const act = (label: string, action: (typeof ACTIONS)[number], className?: string) =>
    button(label, () => send({ type: "act", action }), className);
  return element(
    "div",
    "controls",
    stale && act("Reload", "reload", "primary"),
    unsaved > 0 && act("Save", "save", stale ? "" : "primary"),
    unsaved > 0 && act("Show Changes", "showChanges"),
    act("Find", "find"),
    act("Check Health", "check"),
    act("Compare", "compare"),
    act("Open Shell", "terminal"),
  );
}

/** A whole checkpoint, or one directory of it. */
export async function summary(path: string, checkpoint: string): Promise<Child[]> {
  const [info, status, listing] = await Promise.all([
    ask("info", { path }),
    ask("status", {}),
    ask("ls", { path, long: true, limit: MOST_ENTRIES }),
  ]);
  const isRoot = path === "/";
  const files = info.files.length > 1 && counted(info.files.length, "file");
  const listed = <Item>(title: string, items: Item[], cells: (item: Item) => Child[]) =>
    items.length > 0 && section(title, table([], items, cells));
  return [
    isRoot
      ? header(checkpoint, [info.format, `${formatSize(info.fileBytes)} on disk`, files])
      : header(path, [checkpoint]),
    isRoot && toolbar(status),
    notices(info),
    notices({ notices: [], warnings: info.problems }),
    figures([
      ["parameters", formatCount(info.parameters)],
      ["tensors", formatCount(info.tensors)],
      ["in tensors", formatSize(info.bytes)],
      ["other values", formatCount(info.values)],
      ...(info.unreachable
        ? [["unreachable", formatSize(info.unreachable)] as [string, string]]
        : []),
    ]),
    isRoot &&
      listed("Unsaved edits", status.changes, ({ command, author }) => [
        element("code", "", command),
        element("span", "muted", author),
      ]),
    listing.directory !== null && contents(listing.entries, listing.total, info.bytes),
    shares("dtype", info.dtypes),
    info.devices.some(({ name }) => name !== "cpu") && shares("device", info.devices),
    listed("Tied tensors", info.ties, (group) => [
      element("span", "links", ...group.map((tied) => link(tied))),
    ]),
    listed("Metadata", info.metadata, (pair) => pair),
    listed("Classes", info.classes, (name) => [element("code", "", name)]),
  ];
}
