/** A comparison: the layer map, and the differences with the largest first. */
import type { Subject } from "../src/pages/messages";
import type { Difference } from "../src/protocol/bindings";
import { formatCount } from "../src/protocol/units";
import {
  bar,
  type Child,
  element,
  figures,
  header,
  link,
  notices,
  section,
  wrapping,
} from "./elements";
import { ask } from "./host";
import { layerMap } from "./layerMap";
import { columnFormat } from "./numbers";
import { type Column, listed, naturalOrder, type Order, table } from "./table";

const RELATIVE = ">relative";
const FIRST_ROWS = 25;
/** Below this, one minus a cosine is the rounding of its sums. */
const LEAST_TURN = 1e-13;

function isSpoilt({ newNan, newInf }: Difference): boolean {
  return Boolean(newNan || newInf);
}

/** Cosines of a fine-tune all round to 1, so their distance from it is shown. */
function turn({ cosine }: Difference): number | undefined {
  if (typeof cosine !== "number") return undefined;
  return 1 - cosine < LEAST_TURN ? 0 : 1 - cosine;
}

function remark(each: Difference): string {
  const { kind, old, before, after, oldValue, newValue, newNan, newInf } = each;
  const parts = [
    kind === "renamed" ? `was ${old}` : kind !== "changed" && kind,
    before !== after && [before, after].filter(Boolean).join(" → "),
    oldValue && `${oldValue} → ${newValue}`,
    newNan && `${formatCount(newNan)} new NaN`,
    newInf && `${formatCount(newInf)} new Inf`,
    each.aspects?.includes("attributes") && "its attributes differ",
  ];
  return parts.filter(Boolean).join(", ") || (each.count ? "" : "changed");
}

function pathOf({ kind, path }: Difference): HTMLElement {
  return kind === "removed" ? wrapping(path) : link(path);
}

function searched(each: Difference): string {
  return `${each.path} ${remark(each)}`;
}

function share({ changed, count }: Difference): Child {
  if (!changed || !count) return "";
  const percent = changed === count ? "all" : `${Math.floor((1000 * changed) / count) / 10}%`;
  const made = element("span", "", changed * 1000 < count ? "<0.1%" : percent);
  made.title = `${formatCount(changed)} of ${formatCount(count)} differ`;
  return made;
}

function ranking(all: Difference[], order: Order): HTMLElement {
  // The daemon's ranking puts a new NaN first, and a change from all zeros next.
  const ranks = new Map(all.map((each, rank) => [each, each.count ? -rank : null]));
  const largest = all.reduce((most, each) => Math.max(most, each.relativeNorm ?? 0), 0);
  const relative = columnFormat(all.map((each) => each.relativeNorm));
  const absolute = columnFormat(all.map((each) => each.maxAbs));
  const angle = columnFormat(all.map(turn));
  const columns: (string | Column<Difference>)[] = [
    { heading: "path", key: naturalOrder(all, (each) => each.path), isRising: true },
    { heading: RELATIVE, key: (each) => ranks.get(each), hint: "|after − before| / |before|" },
    "",
    { heading: ">largest", key: (each) => each.maxAbs, hint: "The largest change of one element" },
    { heading: ">1 − cosine", key: turn, isMinor: true, hint: "0 if only the length changed" },
    {
      heading: ">differ",
      key: ({ changed, count }) => count && (changed ?? 0) / count,
      isMinor: true,
      hint: "The share of its elements",
    },
  ];
  const cells = (each: Difference) => [
    element(
      "div",
      "",
      pathOf(each),
      element("div", isSpoilt(each) ? "bad" : "muted", remark(each)),
    ),
    relative(each.relativeNorm),
    typeof each.relativeNorm === "number" && bar(each.relativeNorm, largest),
    absolute(each.maxAbs),
    angle(turn(each)),
    share(each),
  ];
  order.heading ??= RELATIVE;
  return table(columns, all, cells, {
    order,
    rows: FIRST_ROWS,
    text: searched,
  });
}

export async function differences(
  checkpoint: string,
  { other, path }: Subject & { kind: "diff" },
  order: Order,
): Promise<Child[]> {
  const result = await ask("diff", { other, path, sort: "rel", map: true });
  const tensors = result.differences.filter(({ tensor }) => tensor);
  const values = result.differences.filter(({ tensor }) => !tensor);
  const tally = (["changed", "added", "removed", "renamed"] as const)
    .map((kind) => [kind, tensors.filter((each) => each.kind === kind).length] as const)
    .filter(([kind, count]) => count || kind === "changed")
    .map(([kind, count]): [string, string] => [`tensors ${kind}`, formatCount(count)]);
  tally.push(["unchanged", formatCount(result.unchanged)]);
  if (values.length) tally.push(["other values that differ", formatCount(values.length)]);
  return [
    header(`Differences in ${path === "/" ? "" : `${path} of `}${checkpoint}`, [
      `from ${result.before}`,
    ]),
    notices(result),
    figures(tally),
    result.ok && element("p", "banner fine", "No differences"),
    result.map && layerMap(result.map),
    tensors.length > 0 && section("Tensors", ranking(tensors, order)),
    listed("Other values", values, (each) => [pathOf(each), remark(each)], searched),
    listed(
      "Other files",
      result.files,
      ({ name, kind, summary }) => [name, kind, summary],
      ({ name, kind, summary }) => `${name} ${kind} ${summary}`,
    ),
  ];
}
