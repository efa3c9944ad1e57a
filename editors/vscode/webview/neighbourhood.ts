/** A drawing of the nodes around one, in rows, with values flowing downwards. */
import type { GraphNode } from "../src/protocol/bindings";
import { lastName, parent } from "../src/protocol/paths";
import { counted } from "../src/protocol/units";
import { element, linkTo, svg } from "./elements";
import { ask } from "./host";

const DEPTH = 2;
/** At each distance, on each side. */
const MOST_NODES = 6;
const [WIDTH, HEIGHT, GAP_X, GAP_Y] = [176, 56, 16, 26];

interface Box {
  node: GraphNode;
  row: number;
  x: number;
}

/** Adds the nodes on one side of the centre, and gives the paths that there was no room for. */
async function spread(boxes: Map<string, Box>, centre: GraphNode, sign: 1 | -1): Promise<string[]> {
  const side = sign > 0 ? "consumers" : "inputs";
  const [reached, omitted] = [[centre], [] as string[]];
  for (let depth = 1, rim = [centre]; depth <= DEPTH; depth++) {
    const next = new Set(rim.flatMap((node) => node[side].flatMap(({ path }) => path ?? [])));
    const fresh = [...next].filter((path) => !boxes.has(path));
    omitted.push(...fresh.splice(MOST_NODES));
    rim = await Promise.all(fresh.map((path) => ask("node", { path })));
    for (const node of rim) boxes.set(node.path, { node, row: sign * depth, x: 0 });
    reached.push(...rim);
  }
  // Where a path skips a node, as a residual does, its far end moves out past that node.
  const others = new Set(reached.slice(1).map(({ path }) => path));
  for (let round = 0; round < DEPTH; round++) {
    for (const node of reached) {
      const near = boxes.get(node.path) as Box;
      for (const { path } of node[side]) {
        const far = path && others.has(path) && boxes.get(path);
        if (far && sign * far.row <= sign * near.row) far.row = near.row + sign;
      }
    }
  }
  return omitted;
}

/** Puts each box in its row, and gives the size of the whole. */
function arrange(boxes: Box[]): [width: number, height: number] {
  const rows = [...new Set(boxes.map(({ row }) => row))]
    .sort((a, b) => a - b)
    .map((row) => boxes.filter((box) => box.row === row));
  const pitch = WIDTH + GAP_X;
  const width = (Math.max(...rows.map((row) => row.length)) + 0.25) * pitch;
  rows.forEach((members, row) =>
    members.forEach((box, place) => {
      [box.row, box.x] = [row, width / 2 + (place - (members.length - 1) / 2) * pitch];
    }),
  );
  return [width, rows.length * (HEIGHT + GAP_Y) - GAP_Y];
}

function arrow(from: Box, to: Box, all: Box[], isData: boolean): SVGElement {
  const top = (box: Box) => box.row * (HEIGHT + GAP_Y);
  const [start, end] = [top(from) + HEIGHT, top(to)];
  const x = to.x + Math.max(Math.min((from.x - to.x) / 6, WIDTH / 3), -WIDTH / 3);
  const bend = (x0: number, y0: number, x1: number, y1: number) =>
    `C${x0},${(y0 + y1) / 2} ${x1},${(y0 + y1) / 2} ${x1},${y1}`;
  let route = `M${from.x},${start}${bend(from.x, start, x, end)}`;
  let tip = x;
  if (to.row - from.row !== 1) {
    // It goes around the rows that it passes.
    const passed = all.filter(({ row }) => row > from.row && row < to.row);
    const gutter = Math.max(...[...passed, to].map((box) => box.x)) + WIDTH / 2 + GAP_X;
    tip = to.x + WIDTH / 2.5;
    route = `M${from.x},${start}${bend(from.x, start, gutter, start + GAP_Y)}V${end - GAP_Y}`;
    route += bend(gutter, end - GAP_Y, tip, end);
  }
  return svg("path", { class: isData ? "" : "control", d: `${route}m-4,-6l4,6l4,-6` });
}

/** A name with its scope, since most are only an operation's name or `weight`. */
function nameOf(path: string): string {
  return [parent(path), path].map(lastName).filter(Boolean).join("/");
}

function boxOf({ node, row, x }: Box, centre: GraphNode): HTMLElement {
  const { path, op, outputs, inputs, isGraphOutput } = node;
  const type = outputs[0]?.type ?? "";
  const isCentre = node === centre;
  // There is little room, so a dtype is shown only where it is not the centre's.
  const [dtype] = centre.outputs[0]?.type.split(" ") ?? [];
  const brief = type.startsWith(`${dtype} [`) ? type.slice(type.indexOf("[")) : type;
  const role = isGraphOutput ? " · output" : "";
  const label = element(
    "span",
    "",
    element("strong", "", op + role),
    element("span", "", nameOf(path)),
    element("span", "muted", brief),
  );
  const kind = isCentre ? "centre" : inputs.length ? "" : "source";
  const made = linkTo({ subject: { kind: "node", path } }, label, `vertex ${kind}`);
  made.title = `${path}\n${type}`;
  const sizes = { left: x - WIDTH / 2, top: row * (HEIGHT + GAP_Y), width: WIDTH, height: HEIGHT };
  for (const [name, size] of Object.entries(sizes)) made.style.setProperty(name, `${size}px`);
  return made;
}

export async function neighbourhood(centre: GraphNode): Promise<HTMLElement> {
  const boxes = new Map([[centre.path, { node: centre, row: 0, x: 0 }]]);
  const far = [...(await spread(boxes, centre, -1)), ...(await spread(boxes, centre, 1))];
  const omitted = new Set(far.filter((path) => !boxes.has(path))).size;
  const all = [...boxes.values()];
  const [width, height] = arrange(all);
  const arrows = all.flatMap((to) =>
    to.node.inputs.map(({ path, kind }) => {
      const from = boxes.get(path ?? "");
      return from && arrow(from, to, all, kind === "data");
    }),
  );
  const drawing = element(
    "div",
    "drawing",
    svg("svg", { width, height }, ...arrows),
    ...all.map((box) => boxOf(box, centre)),
  );
  drawing.style.width = `${width}px`;
  const rest = omitted > 0 && element("p", "muted", `and ${counted(omitted, "more node")}`);
  return element("div", "", drawing, rest);
}
