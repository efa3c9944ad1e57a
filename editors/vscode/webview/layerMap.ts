/** A comparison as grids, with a row for each kind of tensor and a column for each layer. */
import type { ChangeMap, MapCell, MapGrid } from "../src/protocol/bindings";
import { type Child, element, section, wrapping } from "./elements";
import { send } from "./host";
import { formatNumber } from "./numbers";

const MOST_LABELS = 12;
const STRIDES = [1, 2, 5, 10, 20, 50, 100];
const MOST_CELLS = 20_000;
/** The states that have no shade. */
const MARKS: Partial<Record<MapCell["state"], [mark: string, meaning: string]>> = {
  same: ["·", "unchanged"],
  nan: ["!", "new NaN or Inf"],
  added: ["+", "added"],
  removed: ["−", "removed"],
  renamed: ["→", "moved here"],
  unmeasured: ["?", "changed, with no relative size"],
};

function swatch({ state, shade }: Pick<MapCell, "state" | "shade">): HTMLElement {
  const made = element("span", `cell ${state}`, MARKS[state]?.[0]);
  made.style.setProperty("--shade", `${8 + 92 * (shade ?? 0)}%`);
  return made;
}

/** The table below has the same links for the keyboard. */
function cellOf(cell: MapCell | null | undefined): HTMLElement {
  if (!cell) return element("span", "");
  const { path, state, relativeNorm } = cell;
  const made = swatch(cell);
  made.title = `${path}: ${MARKS[state]?.[1] ?? formatNumber(relativeNorm)}`;
  if (state !== "removed")
    made.addEventListener("click", () => send({ type: "go", subject: { kind: "node", path } }));
  return made;
}

function gridOf({ path, layers, kinds, cells }: MapGrid): HTMLElement {
  const caption = element("span", "muted", wrapping(path));
  if (layers.length * kinds.length > MOST_CELLS)
    return element("p", "", caption, " has too many tensors to draw. Compare a part of it.");
  const isWeights = kinds.every((kind) => kind.endsWith("/weight"));
  const stride = STRIDES.find((each) => layers.length <= each * MOST_LABELS) ?? layers.length;
  const ruler = layers.map((name, index) => {
    const label = index % stride ? "" : (/\d+$/.exec(name)?.[0] ?? name);
    return Object.assign(element("span", "ruler", label), { title: name });
  });
  const rows = kinds.flatMap((kind, index) => [
    element("span", "kind", wrapping(isWeights ? kind.replace(/\/weight$/, "") : kind)),
    ...cells.map((layer) => cellOf(layer[index])),
  ]);
  const made = element("div", "map", caption, ...ruler, ...rows);
  made.style.setProperty("--layers", String(layers.length));
  return element("div", "scrolls", made);
}

export function layerMap({ grids, largest }: ChangeMap): Child {
  if (!grids.length) return false;
  const states = new Set(grids.flatMap(({ cells }) => cells.flat().map((cell) => cell?.state)));
  const shades = [0, 0.25, 0.5, 0.75, 1].map((shade) => swatch({ state: "changed", shade }));
  const scale = element("span", "key", "relative change 0", ...shades, formatNumber(largest));
  const keys = [...states].map(
    (state) =>
      state && MARKS[state] && element("span", "key", swatch({ state, shade: 0 }), MARKS[state][1]),
  );
  const legend = element("div", "axis legend", states.has("changed") && scale, ...keys);
  return section("Layer map", ...grids.map(gridOf), legend);
}
