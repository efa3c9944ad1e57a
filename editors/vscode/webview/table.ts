/** Tables that sort by a click on a heading, narrow to what is sought, and grow on request. */
import { formatCount } from "../src/protocol/units";
import { button, type Child, element, section } from "./elements";

export interface Column<Item> {
  /** One that starts with `>` is over numbers. */
  heading: string;
  /** Makes it sortable. The largest comes first, and an item with no key always last. */
  key?: (item: Item) => number | null | undefined;
  /** The smallest comes first instead. */
  isRising?: boolean;
  /** Hidden on a narrow page. */
  isMinor?: boolean;
  hint?: string;
}

/** The order that the user has chosen, which outlasts a redraw. */
export interface Order {
  heading?: string;
  isReversed?: boolean;
}

interface Options<Item> {
  order?: Order;
  /** The text that the find box searches. */
  text?: (item: Item) => string;
  rows?: number;
}

const MORE_ROWS = 200;

/** The page's find box. Every word in it must be in a row's text, in any case. */
export const finder = Object.assign(element("input", "finder"), {
  type: "search",
  id: "finder",
  placeholder: "Find",
  ariaLabel: "Find on this page",
});
finder.addEventListener("input", () => {
  for (const each of document.querySelectorAll(".searched")) each.dispatchEvent(new Event("find"));
});

/** A dotted key finds its path. */
function folded(text: string): string {
  return text.toLowerCase().replaceAll(".", "/");
}

/** A column's key that orders names as people count: 2 before 10. */
export function naturalOrder<Item>(
  items: Item[],
  name: (item: Item) => string,
): Column<Item>["key"] {
  const collator = new Intl.Collator("en", { numeric: true });
  const byName = items.toSorted((a, b) => collator.compare(name(a), name(b)));
  const places = new Map(byName.map((item, place) => [item, place]));
  return (item) => places.get(item);
}

function sorted<Item>(items: Item[], column: Column<Item> | undefined, sign: number): Item[] {
  const key = column?.key;
  if (!key) return items;
  const keyed = items.map((item) => [key(item) ?? NaN, item] as const);
  keyed.sort(([a], [b]) => Number(isNaN(a)) - Number(isNaN(b)) || sign * (a - b) || 0);
  return keyed.map(([, item]) => item);
}

export function table<Item>(
  headings: (string | Column<Item>)[],
  items: Item[],
  cellsOf: (item: Item) => Child[],
  { order = {}, text, rows = MORE_ROWS }: Options<Item> = {},
): HTMLElement {
  const columns = headings.map((each) => (typeof each === "string" ? { heading: each } : each));
  const classes = columns.map(({ heading, isMinor }: Column<Item>) =>
    [heading.startsWith(">") && "number", isMinor && "minor"].filter(Boolean).join(" "),
  );
  const head = columns.map(({ heading, key, hint = "" }: Column<Item>, index) => {
    const label = heading.replace(/^>/, "");
    const sort = () => {
      order.isReversed = order.heading === heading && !order.isReversed;
      order.heading = heading;
      arrange();
    };
    const cell = element("th", classes[index] ?? "", key ? button(label, sort, "sorter") : label);
    return Object.assign(cell, { title: hint });
  });
  const body = element("tbody", "");
  const more = button("", () => grow(MORE_ROWS), "link more");
  const tally = element("p", "muted");
  let shown = items;

  function grow(count: number): void {
    for (const item of shown.slice(body.rows.length, body.rows.length + count)) {
      const cells = cellsOf(item).map((cell, index) => element("td", classes[index] ?? "", cell));
      body.append(element("tr", "", ...cells));
    }
    more.textContent = `Show more (${formatCount(shown.length - body.rows.length)} left)`;
    more.hidden = body.rows.length === shown.length;
  }

  function arrange(): void {
    const column: Column<Item> | undefined = columns.find((each) => each.heading === order.heading);
    const isRising = Boolean(column?.isRising) !== Boolean(order.isReversed);
    head.forEach((cell, index) => {
      cell.ariaSort = columns[index] === column ? (isRising ? "ascending" : "descending") : null;
    });
    const words = text ? folded(finder.value).split(/\s+/).filter(Boolean) : [];
    const isSought = (item: Item) =>
      words.every((word) => folded(text?.(item) ?? "").includes(word));
    shown = sorted(items.filter(isSought), column, isRising ? 1 : -1);
    tally.hidden = !words.length;
    tally.textContent = words.length
      ? `${formatCount(shown.length)} of ${formatCount(items.length)} found`
      : "";
    body.replaceChildren();
    grow(rows);
  }

  arrange();
  const top = head.length > 0 && element("thead", "", element("tr", "", ...head));
  const made = element("div", "scrolls", tally, element("table", "", top, body), more);
  made.classList.toggle("searched", Boolean(text));
  made.addEventListener("find", arrange);
  return made;
}

/** A section with a plain table, or nothing if there are no items. */
export function listed<Item>(
  title: string,
  items: Item[],
  cellsOf: (item: Item) => Child[],
  text?: (item: Item) => string,
): Child {
  return items.length > 0 && section(title, table([], items, cellsOf, { text }));
}
