import type { Histogram } from "../src/protocol/bindings";
import { counted, formatCount } from "../src/protocol/units";
import { element } from "./elements";
import { formatNumber } from "./numbers";

export function histogram(
  { edges, counts, discrete }: Histogram,
  isLogarithmic: boolean,
): HTMLElement {
  if (!counts.length) return element("p", "muted", "There are no finite values.");
  const scale = isLogarithmic ? Math.log1p : Number;
  const peak = Math.max(...counts);
  const inset = discrete ? 0.5 : 0;
  const [low, high] = [(edges[0] ?? 0) + inset, (edges.at(-1) ?? 0) - inset];
  const bars = counts.map((count, bin) => {
    const [from = 0, to = 0] = edges.slice(bin, bin + 2);
    const bar = element("span", count ? "some" : "");
    bar.style.height = `${(100 * scale(count)) / scale(peak)}%`;
    const column = element("div", "", bar);
    column.title = `${discrete ? from + inset : `${formatNumber(from)} to ${formatNumber(to)}`}: ${counted(count, "value")}`;
    return column;
  });
  const chart = element("div", "histogram", ...bars);
  chart.role = "img";
  chart.ariaLabel = `Histogram from ${formatNumber(low)} to ${formatNumber(high)}`;
  const labels = [formatNumber(low), `tallest bin: ${formatCount(peak)}`, formatNumber(high)];
  return element(
    "div",
    "",
    chart,
    element("div", "axis", ...labels.map((label) => element("span", "", label))),
  );
}
