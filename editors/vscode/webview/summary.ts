import type { Entry, Listing, Share, Status } from "../src/protocol/bindings";
import { segments } from "../src/protocol/paths";
import { counted, formatCount, formatShape, formatSize } from "../src/protocol/units";
import {
  action,
  bar,
  breadcrumbs,
  type Child,
  element,
  figures,
  header,
  link,
  notices,
  section,
} from "./elements";
import { ends } from "./graph";
import { ask } from "./host";
import { type Column, listed, naturalOrder, type Order, table } from "./table";

const MOST_ENTRIES = 200;
const FIRST_ENTRIES = 30;
/** The entry that a Hugging Face model has. */
const CONFIG = "/__config__";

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

/** The largest entries. A directory that holds everything says nothing of sizes, so it is entered. */
async function largest(path: string): Promise<Listing> {
  const listing = await ask("ls", { path, long: true, sort: "size", limit: MOST_ENTRIES });
  const [first] = listing.entries;
  return listing.total === 1 && first?.kind === "directory" && first.children
    ? largest(first.path)
    : listing;
}

function contents(
  { entries, total }: Listing,
  path: string,
  bytes: number,
  order: Order,
): HTMLElement {
  const whole = Math.max(
    bytes,
    entries.reduce((sum, entry) => sum + (entry.bytes ?? 0), 0),
  );
  const cells = (entry: Entry) => [
    link(
      entry.path,
      [...segments(entry.path).slice(segments(path).length, -1), entry.name || '""'].join("/"),
    ),
    entry.shape
      ? `${entry.quantized?.scheme ?? entry.dtype} ${formatShape(entry.quantized?.shape ?? entry.shape)}`
      : (entry.preview ?? counted(entry.children ?? 0, "entry")),
    entry.parameters ? formatCount(entry.parameters) : "",
    entry.bytes ? formatSize(entry.bytes) : "",
    entry.bytes ? bar(entry.bytes, whole) : "",
  ];
  const rest =
    total > entries.length &&
    element(
      "p",
      "muted",
      `and ${formatCount(total - entries.length)} that are no larger, in the tree`,
    );
  const columns: (string | Column<Entry>)[] = [
    { heading: "name", key: naturalOrder(entries, (entry) => entry.name), isRising: true },
    "holds",
    { heading: ">parameters", key: (entry) => entry.parameters, isMinor: true },
    { heading: ">size", key: (entry) => entry.bytes },
    "",
  ];
  order.heading ??= ">size";
  return section("Contents", table(columns, entries, cells, { order, rows: FIRST_ENTRIES }), rest);
}

function toolbar({ unsaved, stale }: Status, isModel: boolean): HTMLElement {
  return element(
    "div",
    "controls",
    stale && action("Reload", "reload", "primary"),
    unsaved > 0 && action("Save", "save", stale ? "" : "primary"),
    unsaved > 0 && action("Show Changes", "showChanges"),
    action("Find", "find"),
    action("Check Health", "check"),
    action("Compare", "compare"),
    isModel && action("Evaluate", "evaluate"),
    action("Open Shell", "terminal"),
  );
}

/** A whole checkpoint, or one directory of it. */
export async function summary(path: string, checkpoint: string, order: Order): Promise<Child[]> {
  const [info, status, listing] = await Promise.all([
    ask("info", { path }),
    ask("status", {}),
    largest(path),
  ]);
  const isRoot = path === "/";
  const files = info.files.length > 1 && counted(info.files.length, "file");
  return [
    isRoot
      ? header(checkpoint, [info.format, `${formatSize(info.fileBytes)} on disk`, files])
      : header(breadcrumbs(path), [checkpoint]),
    isRoot
      ? toolbar(status, info.hidden.includes(CONFIG))
      : element("div", "controls", action("Compare", "compare")),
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
    ...(info.graph ? ends(info.graph) : []),
    listing.directory !== null && contents(listing, path, info.bytes, order),
    shares("quantization", info.schemes),
    shares("dtype", info.dtypes),
    info.devices.some(({ name }) => name !== "cpu") && shares("device", info.devices),
    listed("Tied tensors", info.ties, (group) => [
      element("span", "links", ...group.map((tied) => link(tied))),
    ]),
    listed("Metadata", info.metadata, (pair) => pair),
    listed("Classes", info.classes, (name) => [element("code", "", name)]),
  ];
}
