/** A training run: where it went wrong, its metrics, its checkpoints, and each layer's course. */
import type {
  RunCheckpoint,
  RunTable,
  Suspect,
  TableRow,
  Timeline,
  TimelineRow,
} from "../src/protocol/bindings";
import { inFile } from "../src/protocol/paths";
import { counted, formatSize } from "../src/protocol/units";
import {
  button,
  checkbox,
  type Child,
  element,
  fill,
  header,
  link,
  linkTo,
  notices,
  section,
  wrapping,
} from "./elements";
import { ask, send } from "./host";
import { columnFormat, formatNumber, formatValue } from "./numbers";
import { chart } from "./series";
import { type Column, type Order, table } from "./table";

const FOLLOW_MS = 2000;
const MOST_CHARTS = 6;
const TROUBLES = { nan: "NaN", inf: "Inf", jump: "jump" };

/** What the user has chosen, which outlasts a redraw. */
export class RunChoices {
  readonly checkpoints: Order = { heading: "checkpoint" };
  readonly layers: Order = { heading: "layer" };
  isByTensor = false;
  isFollowing = false;
}

function numeric(value: unknown): number | null {
  return typeof value === "number" ? value : null;
}

function isNotFinite(value: unknown): boolean {
  return typeof value === "object" && /^(NaN|-?Inf)$/.test(formatValue(value));
}

function stepOf(checkpoint: RunCheckpoint | undefined): string {
  return typeof checkpoint?.step === "number"
    ? `step ${checkpoint.step}`
    : (checkpoint?.name ?? "");
}

function open(checkpoint: RunCheckpoint | undefined, path: string): void {
  if (checkpoint) send({ type: "go", file: checkpoint.file, subject: { kind: "node", path } });
}

function comparison(
  label: string,
  after: RunCheckpoint | undefined,
  before: RunCheckpoint | undefined,
): Child {
  if (!after || !before) return false;
  const subject = { kind: "diff", other: inFile(before.file, "/"), path: "/" } as const;
  const made = linkTo({ file: after.file, subject }, label);
  made.title = `Compare with ${before.name}`;
  return made;
}

function metrics({ columns, rows, best }: RunTable): Child {
  const charts = columns.flatMap((path) => {
    const values = rows.map((row) => numeric(row.values[path]));
    const known = values.filter((value) => value !== null);
    if (new Set(known).size < 2) return [];
    const drawn = chart({
      label: path,
      values,
      isLine: true,
      marked: best?.path === path ? rows.findIndex(({ file }) => file === best.file) : -1,
      isSpoilt: (slot) => isNotFinite(rows[slot]?.values[path]),
      describe: (slot) =>
        `${stepOf(rows[slot])}: ${formatValue(rows[slot]?.values[path] ?? "none")}`,
      choose: (slot) => open(rows[slot], "/"),
    });
    const range = [Math.min(...known), Math.max(...known)].map(formatNumber).join(" to ");
    return [element("div", "", element("div", "axis", wrapping(path.slice(1)), range), drawn)];
  });
  return charts.length > 0 && element("div", "metrics", ...charts.slice(0, MOST_CHARTS));
}

function checkpoints({ columns, rows, best }: RunTable, order: Order): HTMLElement {
  const formats = columns.map((path) => {
    const values = rows.map((row) => numeric(row.values[path]));
    return values.every((value) => Number.isInteger(value ?? 0)) ? String : columnFormat(values);
  });
  const places = new Map(rows.map((row, place) => [row, place]));
  const before = (row: TableRow) =>
    rows.slice(0, places.get(row)).findLast(({ health }) => health !== "unreadable");
  const headings: (string | Column<TableRow>)[] = [
    { heading: "checkpoint", key: (row) => places.get(row), isRising: true },
    { heading: ">step", isMinor: true },
    { heading: ">size", key: (row) => row.bytes, isMinor: true },
    "health",
    ...columns.map((path) => ({
      heading: `>${path.slice(1)}`,
      key: (row: TableRow) => numeric(row.values[path]),
    })),
    { heading: "", isMinor: true },
  ];
  const cells = (row: TableRow) => [
    row.health === "unreadable" ? row.name : link("/", row.name, row.file),
    String(row.step ?? ""),
    formatSize(row.bytes),
    row.health === "damaged"
      ? linkTo({ file: row.file, subject: { kind: "check" } }, row.health, "link bad")
      : element("span", row.problem ? "bad" : "muted", row.health),
    ...columns.map((path, index) => {
      const value = row.values[path] ?? "";
      const isBest = best?.file === row.file && best.path === path;
      const made = element(
        "span",
        isBest ? "best" : isNotFinite(value) ? "bad" : "",
        formatValue(value, formats[index]),
      );
      return Object.assign(made, { title: formatValue(value, String) });
    }),
    row.health !== "unreadable" && comparison("changes", row, before(row)),
  ];
  const text = (row: TableRow) => `${row.name} ${row.health} ${row.problem ?? ""}`;
  return table(headings, rows, cells, { order, text, rows: 50 });
}

function overview(run: RunTable, order: Order): Child[] {
  const best = run.rows.find(({ file }) => file === run.best?.file);
  const problems = run.rows.filter(({ problem }) => problem);
  return [
    notices(run),
    metrics(run),
    section(
      "Checkpoints",
      best &&
        element("p", "", `Best ${run.best?.path.slice(1)}: `, link("/", best.name, best.file)),
      checkpoints(run, order),
    ),
    problems.length > 0 &&
      section(
        "Problems",
        table([], problems, ({ name, problem }) => [element("span", "bad name", name), problem], {
          text: ({ name, health, problem }) => `${name} ${health} ${problem}`,
          rows: 5,
        }),
      ),
  ];
}

function trouble({ file, path, kind, message }: Suspect, all: RunCheckpoint[]): HTMLElement {
  const place = all.findIndex((each) => each.file === file);
  const before = all.slice(0, place).findLast(({ problem }) => !problem);
  return element(
    "p",
    `banner ${kind === "jump" ? "warning" : "error"}`,
    element("strong", "", `First ${TROUBLES[kind]} at ${stepOf(all[place])}`),
    ` (${all[place]?.name})\n`,
    link(path, path, file),
    `: ${message}. `,
    comparison("See what changed", all[place], before),
  );
}

function verdict({ suspect, firstNotFinite, checkpoints, ...noted }: Timeline): Child[] {
  const read = checkpoints.filter(({ problem }) => !problem).length;
  const troubles = [suspect?.kind === "jump" && suspect, firstNotFinite];
  return [
    ...troubles.map((each) => each && trouble(each, checkpoints)),
    !suspect &&
      element("p", "banner fine", `No NaN, Inf or jump in ${counted(read, "readable checkpoint")}`),
    notices(noted),
  ];
}

function layers({ rows, checkpoints, suspect }: Timeline, order: Order): HTMLElement {
  const marked = checkpoints.findIndex(({ file }) => file === suspect?.file);
  // A norm leaves NaN out, so that of a spoilt layer would mislead.
  const latest = ({ norms, notFinite }: TimelineRow) =>
    norms.findLast((norm, slot) => norm !== null && !notFinite[slot]);
  const peak = (row: TimelineRow) => Math.max(...row.changes.map((change) => change ?? 0));
  const norm = columnFormat(rows.map(latest));
  const change = columnFormat(rows.map(peak));
  const course = (row: TimelineRow, what: string, values: (number | null)[]) =>
    chart({
      label: `${what} of ${row.path}`,
      values,
      marked,
      isSpoilt: (slot) => Boolean(row.notFinite[slot]),
      describe: (slot) =>
        `${stepOf(checkpoints[slot])}: ${what} ${formatNumber(values[slot] ?? null)}` +
        (row.notFinite[slot] ? `, with ${row.notFinite[slot]} NaN or Inf` : ""),
      choose: (slot) => open(checkpoints[slot], row.path),
    });
  const places = new Map(rows.map((row, place) => [row, place]));
  const headings: (string | Column<TimelineRow>)[] = [
    { heading: "layer", key: (row) => places.get(row), isRising: true },
    { heading: "norm", isMinor: true },
    { heading: ">last norm", key: latest, isMinor: true, hint: "The last that had no NaN or Inf" },
    { heading: "change", hint: "The L2 distance from the checkpoint before" },
    { heading: ">largest change", key: peak },
  ];
  const cells = (row: TimelineRow) => [
    wrapping(row.path),
    course(row, "norm", row.norms),
    norm(latest(row)),
    course(row, "change", row.changes),
    change(peak(row)),
  ];
  return table(headings, rows, cells, { order, text: (row) => row.path });
}

export function run(name: string, files: string[], choices: RunChoices): Child[] {
  const [top, middle, bottom] = [
    element("div", ""),
    element("div", ""),
    element("div", "timeline"),
  ];
  let request = new AbortController();
  let version: string | undefined;

  /** Headers come at once. Health and the timeline take reading every byte. */
  async function read(): Promise<void> {
    request.abort();
    const { signal } = (request = new AbortController());
    const draw = (place: HTMLElement, content: Promise<Child[]>) => (fill(place, content), content);
    const tabulate = (quick: boolean) =>
      ask("table", { quick }, signal).then((found) => overview(found, choices.checkpoints));
    const params = { tensors: choices.isByTensor, follow: choices.isFollowing };
    if (!middle.hasChildNodes()) await draw(middle, tabulate(true));
    const timeline = ask("timeline", params, signal);
    fill(
      bottom,
      timeline.then(
        (found) => [layers(found, choices.layers)],
        () => [],
      ),
    );
    fill(top, timeline.then(verdict));
    version = await timeline.then(
      (found) => found.version,
      () => undefined,
    );
    await draw(middle, tabulate(false));
    while (choices.isFollowing) {
      await new Promise((resolve) => setTimeout(resolve, FOLLOW_MS));
      // Another subject has taken the page.
      if (!top.isConnected) return;
      const now = await ask("timeline", { ...params, unless: version }, signal).catch(
        () => undefined,
      );
      if (now && now.version !== version) return refresh();
    }
  }

  // A failure is on the page already.
  const refresh = () => void read().catch(() => undefined);
  const option = (label: string, choice: "isByTensor" | "isFollowing") =>
    checkbox(label, choices[choice], (checked) => {
      choices[choice] = checked;
      refresh();
    });
  refresh();
  return [
    header(`Checkpoints of ${name}`, [
      files.length > 1 ? counted(files.length, "checkpoint") : files[0],
      "as it is on disk",
    ]),
    element(
      "div",
      "controls",
      button("Refresh", refresh),
      option("follow new checkpoints", "isFollowing"),
    ),
    top,
    middle,
    section(
      "Timeline",
      element(
        "div",
        "controls",
        option("each tensor", "isByTensor"),
        element(
          "span",
          "muted",
          "Each chart has its own scale. Red is NaN or Inf. A click opens the checkpoint.",
        ),
      ),
      bottom,
    ),
  ];
}
