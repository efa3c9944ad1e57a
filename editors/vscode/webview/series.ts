/** A figure through a run, as a small chart with a slot for each checkpoint. */
import { svg } from "./elements";

export interface Series {
  label: string;
  values: (number | null)[];
  /** A line between its least and its most, in place of bars from zero. */
  isLine?: boolean;
  /** Whether a slot holds NaN or Inf. */
  isSpoilt(slot: number): boolean;
  /** The slot to pick out. */
  marked: number;
  describe(slot: number): string;
  choose(slot: number): void;
}

export function chart(series: Series): SVGElement {
  const { values, isLine, marked } = series;
  const known = values.flatMap((value, slot) => (value === null ? [] : [[slot, value] as const]));
  const low = isLine ? Math.min(...known.map(([, value]) => value)) : 0;
  const span = Math.max(...known.map(([, value]) => value)) - low;
  const share = (value: number) => (span ? (value - low) / span : isLine ? 0.5 : 0);
  const box = (slot: number, height: number) => `M${slot + 0.08},1v${-height}h0.84V1z`;
  const points = known.map(([slot, value]) => `${slot + 0.5},${0.92 - 0.84 * share(value)}`);
  const bars = known.map(([slot, value]) => box(slot, Math.max(share(value), 0.04)));
  const spoilt = values.map((_, slot) => (series.isSpoilt(slot) ? box(slot, 1) : ""));
  const tip = svg("title", {});
  const made = svg(
    "svg",
    {
      class: `series ${isLine ? "tall" : ""}`,
      viewBox: `0 0 ${values.length} 1`,
      preserveAspectRatio: "none",
      role: "img",
      "aria-label": series.label,
    },
    tip,
    marked >= 0 && svg("rect", { class: "marked", x: marked, width: 1, height: 1 }),
    isLine && svg("polyline", { points: points.join(" ") }),
    isLine && svg("path", { class: "dots", d: points.map((point) => `M${point}h0`).join("") }),
    !isLine && svg("path", { d: bars.join("") }),
    svg("path", { class: "spoilt", d: spoilt.join("") }),
  );
  const slotAt = ({ clientX }: MouseEvent) => {
    const { left, width } = made.getBoundingClientRect();
    const slot = Math.floor(((clientX - left) / width) * values.length);
    return Math.max(Math.min(slot, values.length - 1), 0);
  };
  made.addEventListener("mousemove", (event) => (tip.textContent = series.describe(slotAt(event))));
  made.addEventListener("click", (event) => series.choose(slotAt(event)));
  return made;
}
