import type { Heatmap } from "../src/protocol/bindings";
import { formatCount, formatShape } from "../src/protocol/units";
import { button, element } from "./elements";
import { formatNumber } from "./numbers";

type Pixel = [red: number, green: number, blue: number, alpha: number];

const MOST_RINGS = 40;
const CLEAR: Pixel = [0, 0, 0, 0];
const NAN: Pixel = [255, 0, 255, 255];
const INF: Pixel = [0, 255, 0, 255];

/** Values fade into the editor's background, so one scale suits every theme. */
function pixel(value: number, { low, high }: Heatmap): Pixel {
  if (!low && !high) return CLEAR;
  const span = high / 2 - low / 2;
  const along = span ? (value / 2 - low / 2) / span : 0.5;
  const strength = low < 0 && high > 0 ? 2 * along - 1 : high > 0 ? along : along - 1;
  const alpha = 255 * Math.min(Math.abs(strength), 1) ** 0.8;
  return strength < 0 ? [48, 132, 240, alpha] : [240, 96, 48, alpha];
}

function canvasOf(className: string, rows: Pixel[][]): HTMLCanvasElement {
  const canvas = element("canvas", className);
  [canvas.height, canvas.width] = [rows.length, rows[0]?.length ?? 0];
  const image = new ImageData(new Uint8ClampedArray(rows.flat(2)), canvas.width);
  canvas.getContext("2d")?.putImageData(image, 0, 0);
  return canvas;
}

function range(edges: number[], cell: number): string {
  const [from = 0, to = 0] = edges.slice(cell, cell + 2);
  return to - from > 1 ? `${from}:${to}` : String(from);
}

function positionOf(flat: number, shape: number[]): number[] {
  const position = [];
  for (const length of shape.toReversed()) {
    position.unshift(flat % length);
    flat = Math.floor(flat / length);
  }
  return position;
}

/** The position of the tensor's first NaN, or else of its first Inf. */
export function firstFlaw({ flagged, flaggedAt, nan, shape }: Heatmap): number[] | undefined {
  const places = flaggedAt.filter((_, index) => !nan || flagged[index]?.[2]);
  return places.length ? positionOf(Math.min(...places), shape) : undefined;
}

/** A ring around each marked cell, if they are so few that one could be overlooked. */
function rings(map: Heatmap, choose: (position: number[]) => void): HTMLElement[] {
  if (map.flagged.length > MOST_RINGS) return [];
  return map.flagged.map(([y, x, nan], index) => {
    const position = positionOf(map.flaggedAt[index] ?? 0, map.shape);
    const ring = button("", () => choose(position), `ring ${nan ? "nan" : "inf"}`);
    ring.ariaLabel = ring.title = `${nan ? "NaN" : "Inf"} at ${formatShape(position)}`;
    ring.style.top = `${(100 * (y + 0.5)) / (map.rowEdges.length - 1)}%`;
    ring.style.left = `${(100 * (x + 0.5)) / (map.columnEdges.length - 1)}%`;
    return ring;
  });
}

/** `choose` is given the position of a clicked cell's NaN or Inf, or else of its first element. */
export function heatmap(map: Heatmap, choose: (position: number[]) => void): HTMLElement {
  const { values, low, high, rowEdges, columnEdges } = map;
  const flags = new Map(map.flagged.map(([y, x, nan]) => [`${y} ${x}`, nan ? NAN : INF]));
  const canvas = canvasOf(
    "heatmap",
    values.map((row, y) =>
      row.map((value, x) => flags.get(`${y} ${x}`) ?? pixel(value ?? low, map)),
    ),
  );
  const [height = 0, width = 0] = [rowEdges.at(-1), columnEdges.at(-1)];
  const caption = `${formatCount(height)} × ${formatCount(width)}${map.pool === "value" ? "" : `, ${map.pool} of each cell`}`;
  canvas.role = "img";
  canvas.ariaLabel = `Heatmap, ${caption}`;

  const cellAt = ({ offsetX, offsetY }: MouseEvent): [number, number] => [
    Math.max(
      Math.min(Math.floor((offsetY / canvas.clientHeight) * canvas.height), canvas.height - 1),
      0,
    ),
    Math.max(
      Math.min(Math.floor((offsetX / canvas.clientWidth) * canvas.width), canvas.width - 1),
      0,
    ),
  ];
  canvas.addEventListener("mousemove", (event) => {
    const [y, x] = cellAt(event);
    const flag = flags.get(`${y} ${x}`);
    const shown = flag
      ? `holds ${flag === NAN ? "NaN" : "Inf"}`
      : formatNumber(values[y]?.[x] ?? null);
    canvas.title = `[${range(rowEdges, y)}, ${range(columnEdges, x)}] ${shown}`;
  });
  canvas.addEventListener("click", (event) => {
    const [y, x] = cellAt(event);
    const flaw = map.flaggedAt[map.flagged.findIndex((cell) => cell[0] === y && cell[1] === x)];
    choose(positionOf(flaw ?? (rowEdges[y] ?? 0) * width + (columnEdges[x] ?? 0), map.shape));
  });

  const steps = Array.from({ length: 65 }, (_, step) =>
    pixel(low * (1 - step / 64) + high * (step / 64), map),
  );
  const key = (count: number, label: string, colour: Pixel) =>
    count > 0 && element("span", "key", canvasOf("swatch", [[colour]]), label);
  const legend =
    low !== high &&
    element("span", "key", formatNumber(low), canvasOf("scale", [steps]), formatNumber(high));
  return element(
    "div",
    "",
    element("div", "plot", canvas, ...rings(map, choose)),
    element("div", "axis", caption, key(map.nan, "NaN", NAN), key(map.inf, "Inf", INF), legend),
  );
}
