/** A graph's node, with links along its edges. */
import type { GraphEdge, GraphNode } from "../src/protocol/bindings";
import { type Child, element, link, section, table } from "./elements";

function edges(title: string, all: GraphEdge[]): Child {
  const cells = ({ path, name, op, kind, index, type }: GraphEdge) => [
    kind === "data" ? `input ${index}` : kind,
    path ? link(path) : name ? `${name} (missing)` : "(left out)",
    op,
    kind !== "control" && path && type,
  ];
  return all.length > 0 && section(title, table([], all, cells));
}

export function connections(node: GraphNode): Child[] {
  const listed = (title: string, rows: [string, string][]) =>
    rows.length > 0 &&
    section(
      title,
      table([], rows, ([name, text]) => [name, element("code", "", text)]),
    );
  return [
    edges("Inputs", node.inputs),
    listed(
      "Outputs",
      node.outputs.map(({ name, type }) => [name, type]),
    ),
    edges("Consumers", node.consumers),
    listed(
      "Attributes",
      node.attributes.map(({ name, text }) => [name, text]),
    ),
  ];
}
