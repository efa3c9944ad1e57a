import type { Entry, Statistics } from "../src/protocol/bindings";
import { counted, formatCount, formatShape, formatSize } from "../src/protocol/units";
import {
  breadcrumbs,
  checkbox,
  type Child,
  element,
  figures,
  fill,
  header,
  notices,
  section,
} from "./elements";
import { ValueGrid } from "./grid";
import { firstFlaw, heatmap } from "./heatmap";
import { histogram } from "./histogram";
import { ask } from "./host";
import { formatNumber } from "./numbers";

const BINS = 64;
const HEATMAP_CELLS: [number, number] = [96, 192];

/** What the user has chosen, which outlasts a redraw after an edit. */
export class TensorChoices {
  position: number[] = [];
  isLogarithmic = false;
  isSliceOnly = false;
  /** Where the grid goes next: to the element that a link named, or to the first NaN or Inf. */
  wanted: number[] | "flaw" | undefined = "flaw";
}

function statistics({ min, max, mean, std, zeros, nan, inf, count }: Statistics): HTMLElement {
  const share = zeros ? ` (${Math.floor((1000 * zeros) / count) / 10}%)` : "";
  return figures([
    ["min", formatNumber(min)],
    ["max", formatNumber(max)],
    ["mean", formatNumber(mean)],
    ["std (population)", formatNumber(std)],
    ["zeros", formatCount(zeros) + share],
    ["NaN", formatCount(nan), nan ? "bad" : ""],
    ["Inf", formatCount(inf), inf ? "bad" : ""],
  ]);
}

function titled(title: string, option: Child, content: HTMLElement): HTMLElement {
  const made = section(title, content);
  if (option) made.firstChild?.after(option);
  return made;
}

function distribution(
  path: string,
  isIntegral: boolean,
  choices: TensorChoices,
): [HTMLElement, HTMLElement] {
  const measured = ask("hist", { path, bins: isIntegral ? null : BINS });
  const chart = element("div", "chart");
  const draw = () =>
    fill(
      chart,
      measured.then(
        (found) => [histogram(found, choices.isLogarithmic)],
        () => [],
      ),
    );
  const scale = checkbox("log scale", choices.isLogarithmic, (checked) => {
    choices.isLogarithmic = checked;
    draw();
  });
  const numbers = measured.then((found) => [statistics(found.statistics), notices(found)]);
  return [fill(element("div", "statistics"), numbers), titled("Histogram", scale, draw())];
}

function picture(
  path: string,
  canSlice: boolean,
  choices: TensorChoices,
  grid: ValueGrid,
): HTMLElement {
  const chart = element("div", "chart");
  let [request, drawn] = [new AbortController(), ""];

  function draw(): void {
    const slice = canSlice && choices.isSliceOnly ? choices.position.slice(0, -2) : [];
    const part = slice.length ? `${path}[${slice.join(",")}]` : path;
    if (part === drawn) return;
    request.abort();
    [request, drawn] = [new AbortController(), part];
    const map = ask("heatmap", { path: part, room: HEATMAP_CELLS }, request.signal);
    fill(
      chart,
      map.then((found) => {
        const choose = (position: number[]) => grid.seek([...slice, ...position]);
        const flaw =
          choices.wanted === "flaw" && !choices.position.some(Boolean) && firstFlaw(found);
        choices.wanted = undefined;
        if (flaw) choose(flaw);
        return [heatmap(found, choose)];
      }),
    );
  }

  grid.onDidMove = draw;
  draw();
  const slicing = checkbox("this slice only", choices.isSliceOnly, (checked) => {
    choices.isSliceOnly = checked;
    draw();
  });
  return titled("Heatmap", canSlice && slicing, chart);
}

function tensorHeader(entry: Entry, checkpoint: string): HTMLElement {
  // A file that holds one bare tensor has no other name for it.
  const isBare = entry.path === "/";
  return header(isBare ? checkpoint : breadcrumbs(entry.path), [
    !isBare && checkpoint,
    `${entry.dtype} ${formatShape(entry.shape ?? [])}`,
    counted(entry.parameters ?? 0, "element"),
    formatSize(entry.bytes ?? 0),
    entry.device,
    entry.type,
    entry.resident && `resident on ${entry.resident}`,
    entry.note,
    entry.changed && "unsaved",
  ]);
}

/** The entry of a quantized weight's codes, as the weight that the daemon's figures are of. */
function decoded(entry: Entry): Entry {
  const { shape, scheme, path, bits } = entry.quantized ?? {};
  if (!shape || !scheme || !path) return entry;
  return {
    ...entry,
    path,
    shape,
    dtype: "float32",
    parameters: shape.reduce((count, size) => count * size, 1),
    directory: false,
    note: `decoded from ${scheme}, ${bits?.toPrecision(3) ?? "?"} bits`,
  };
}

export function tensor(stored: Entry, checkpoint: string, choices: TensorChoices): Child[] {
  const entry = decoded(stored);
  const { path } = entry;
  const shape = entry.shape ?? [];
  const heading = tensorHeader(entry, checkpoint);
  if (!entry.parameters) return [heading, element("p", "muted", "It has no elements.")];
  // Only a dense tensor takes an index, which also leaves out the tensors below it.
  const isDense = !entry.type;
  const alone = entry.directory && isDense ? `${path}[...]` : path;
  const [numbers, bins] = distribution(alone, /int|bool/.test(entry.dtype ?? ""), choices);
  const grid = new ValueGrid(path, shape, choices.position);
  if (Array.isArray(choices.wanted)) grid.seek(choices.wanted);
  const charts =
    entry.parameters > 1 &&
    element("div", "charts", bins, picture(path, isDense && shape.length > 2, choices, grid));
  return [heading, numbers, charts, section("Values", grid.element)];
}
