import type { Grid } from "../src/protocol/bindings";
import { formatCount, formatShape } from "../src/protocol/units";
import { button, element, fill } from "./elements";
import { ask } from "./host";
import { formatValue } from "./numbers";

const ROWS = 12;
const COLUMNS = 8;

function cell(value: unknown, isChosen: boolean, choose: () => void): HTMLElement {
  const text = formatValue(value);
  const made = element("td", /NaN|Inf/.test(text) ? "bad" : value === 0 ? "muted" : "", text);
  made.title = formatValue(value, String);
  made.classList.toggle("chosen", isChosen);
  made.addEventListener("click", choose);
  return made;
}

/** A vector is wrapped, so its row labels count elements and its column labels are offsets. */
function tableOf(
  { shape, values, row, column, indices }: Grid,
  down: number,
  across: number,
  choose: (position: number[]) => void,
): HTMLElement {
  const isVector = shape.length === 1;
  const chosen = down * COLUMNS + across;
  const [first = []] = values;
  const lines = isVector
    ? Array.from({ length: Math.ceil(first.length / COLUMNS) }, (_, line) =>
        first.slice(line * COLUMNS, (line + 1) * COLUMNS),
      )
    : values;
  const at = (y: number, x: number) =>
    isVector ? [column + y * COLUMNS + x] : [...indices, row + y, column + x];
  const head = (lines[0] ?? []).map((_, x) =>
    element("th", "", isVector ? `+${x}` : String(column + x)),
  );
  const body = lines.map((line, y) =>
    element(
      "tr",
      "",
      element("th", "", String(isVector ? column + y * COLUMNS : row + y)),
      ...line.map((value, x) => cell(value, y * COLUMNS + x === chosen, () => choose(at(y, x)))),
    ),
  );
  return element(
    "table",
    "",
    element("thead", "", element("tr", "", element("td", ""), ...head)),
    element("tbody", "", ...body),
  );
}

/** The page of values around `position`, which has an index for each axis and is changed in place. */
export class ValueGrid {
  readonly element: HTMLElement;
  onDidMove: () => void = () => undefined;
  private readonly page = element("div", "grid scrolls");
  private readonly exact = element("code", "");
  private readonly inputs: HTMLInputElement[] = [];
  private request = new AbortController();
  private isSought = false;

  constructor(
    private readonly path: string,
    private readonly shape: number[],
    private readonly position: number[],
  ) {
    const rank = shape.length;
    const [down, across] = rank === 1 ? [0, 0] : [rank - 2, rank - 1];
    const [tall, wide] = [rank === 1 ? ROWS * COLUMNS : ROWS, COLUMNS];
    const steps: Record<string, [axis: number, distance: number]> = {
      PageUp: [down, -tall],
      PageDown: [down, tall],
      ArrowUp: [down, -tall / ROWS],
      ArrowDown: [down, tall / ROWS],
      ArrowLeft: [across, -1],
      ArrowRight: [across, 1],
    };
    const pager = (sign: string, label: string, axis: number, distance: number) => {
      const made = button(sign, () => this.step(axis, distance));
      made.ariaLabel = made.title = label;
      made.id = label.replace(" ", "-");
      return (shape[axis] ?? 0) > Math.abs(distance) && made;
    };
    this.exact.role = "status";
    this.page.id = "values";
    this.page.tabIndex = 0;
    this.page.role = "group";
    this.page.ariaLabel = "Values. The arrow and page keys move.";
    this.page.addEventListener("keydown", (event) => {
      const step = steps[event.key];
      if (!step || event.ctrlKey || event.metaKey || event.altKey) return;
      event.preventDefault();
      this.step(...step);
    });
    const names =
      rank === 1
        ? ["index"]
        : [...shape.slice(0, -2).map((_, axis) => `axis ${axis}`), "row", "column"];
    const controls = element(
      "div",
      "controls",
      ...shape.map((_, axis) => this.picker(axis, names[axis] ?? "")),
      pager("↑", "Previous rows", down, -tall),
      pager("↓", "Next rows", down, tall),
      rank > 1 && pager("←", "Previous columns", across, -wide),
      rank > 1 && pager("→", "Next columns", across, wide),
    );
    this.element = element("div", "values", element("p", "exact", this.exact), controls, this.page);
    this.moveTo(position);
  }

  moveTo(wanted: number[]): void {
    const { path, shape, position } = this;
    position.splice(
      0,
      Infinity,
      ...shape.map((length, axis) =>
        Math.max(Math.min(Math.trunc(wanted[axis] || 0), length - 1), 0),
      ),
    );
    this.inputs.forEach((input, axis) => (input.value = String(position[axis])));
    const [row = 0, column = 0] = [0, 0, ...position].slice(-2);
    const size = { rows: ROWS, columns: shape.length === 1 ? ROWS * COLUMNS : COLUMNS };
    const [down, across] = [row % size.rows, column % size.columns];
    const corner = { row: row - down, column: column - across };
    this.request.abort();
    this.request = new AbortController();
    const page = ask(
      "grid",
      { path, indices: position.slice(0, -2), ...corner, ...size },
      this.request.signal,
    );
    fill(
      this.page,
      page.then((grid) => {
        const value = formatValue(grid.values[down]?.[across], String);
        this.exact.textContent = `${formatShape(position)} = ${value}`;
        if (this.isSought) requestAnimationFrame(() => this.showChosen());
        return [tableOf(grid, down, across, (place) => this.moveTo(place))];
      }),
    );
    this.onDidMove();
  }

  /** Moves to an element, and scrolls until it is in sight. */
  seek(position: number[]): void {
    this.isSought = true;
    this.moveTo(position);
  }

  private showChosen(): void {
    this.isSought = false;
    this.page.querySelector(".chosen")?.scrollIntoView({ block: "nearest", inline: "nearest" });
  }

  private step(axis: number, distance: number): void {
    if (this.shape.length)
      this.moveTo(this.position.with(axis, (this.position[axis] ?? 0) + distance));
  }

  private picker(axis: number, name: string): HTMLElement {
    const input = Object.assign(element("input", ""), {
      type: "number",
      min: "0",
      max: String((this.shape[axis] ?? 1) - 1),
    });
    input.id = `axis-${axis}`;
    input.addEventListener("change", () =>
      this.moveTo(this.position.with(axis, input.valueAsNumber)),
    );
    this.inputs.push(input);
    input.ariaLabel = name;
    return element(
      "label",
      "",
      name,
      input,
      element("span", "muted", `of ${formatCount(this.shape[axis] ?? 0)}`),
    );
  }
}
