/** A graph's two ends, and one node with links along its edges. */
import type { GraphEdge, GraphEnd, GraphNode, GraphSummary } from "../src/protocol/bindings";
import { formatCount } from "../src/protocol/units";
import { type Child, element, figures, fill, link, section, wrapping } from "./elements";
import { neighbourhood } from "./neighbourhood";
import { listed } from "./table";

/** The hidden entry that sets it. */
const IR_VERSION = "/__metadata__/ir_version";

function edge({ path, name, op, kind, index, type }: GraphEdge): Child[] {
  return [
    kind === "data" ? `input\u00a0${index}` : kind,
    path ? link(path) : name ? `${name} (missing)` : "(left out)",
    op,
    kind !== "control" && path && element("code", "", type),
  ];
}

export function ends({ nodes, inputs, outputs, irVersion, opsets }: GraphSummary): Child[] {
  const cells = ({ name, type, path }: GraphEnd) => [link(path, name), element("code", "", type)];
  const tiles: [string, Child][] = [["nodes", formatCount(nodes)]];
  for (const { domain, version } of opsets) tiles.push([`opset ${domain}`, String(version)]);
  if (irVersion !== null) tiles.push(["IR version", link(IR_VERSION, String(irVersion))]);
  const lists = [listed("Inputs", inputs, cells), listed("Outputs", outputs, cells)];
  return [figures(tiles), element("div", "charts", ...lists)];
}

export function connections(node: GraphNode): Child[] {
  const drawing = fill(
    element("div", "scrolls"),
    neighbourhood(node).then((made) => [made]),
  );
  // A drawing that is wider than the page starts with its centre in sight.
  new ResizeObserver(() => {
    drawing.scrollLeft = (drawing.scrollWidth - drawing.clientWidth) / 2;
  }).observe(drawing);
  return [
    section("Neighbourhood", drawing),
    listed("Inputs", node.inputs, edge),
    listed("Outputs", node.outputs, ({ name, type }) => [
      wrapping(name),
      element("code", "", type),
    ]),
    listed("Consumers", node.consumers, edge),
    listed("Attributes", node.attributes, ({ name, text }) => [name, element("code", "", text)]),
  ];
}
