/** What `check` found. A finding leads to the value that it is about. */
import type { Finding } from "../src/protocol/bindings";
import { counted, formatSize } from "../src/protocol/units";
import { action, type Child, element, header, linkTo, notices, wrapping } from "./elements";
import { ask } from "./host";
import { listed } from "./table";

function cells({ severity, kind, path, index, message }: Finding): Child[] {
  const position = index ?? undefined;
  return [
    element("span", severity === "damage" ? "bad" : "doubtful", severity),
    path && kind !== "missing"
      ? linkTo({ subject: { kind: "node", path, position } }, wrapping(path))
      : wrapping(path ?? ""),
    message,
  ];
}

export async function health(checkpoint: string): Promise<Child[]> {
  const { ok, findings, unusualImports, ...read } = await ask("check", {});
  const damaged = findings.filter(({ severity }) => severity === "damage").length;
  const verdict = ok ? "No damage" : `Damaged: ${counted(damaged, "problem")}`;
  return [
    header(`Health of ${checkpoint}`, [
      counted(read.tensors, "tensor"),
      formatSize(read.bytes),
      read.checksums > 0 && `${counted(read.checksums, "checksum")} verified`,
      read.architecture && `held against ${read.architecture}`,
    ]),
    element("p", `banner ${ok ? "fine" : "error"}`, verdict),
    read.salvageable && element("div", "controls", action("Salvage...", "salvage", "primary")),
    notices(read),
    listed(
      "Findings",
      findings,
      cells,
      (each) => `${each.severity} ${each.path ?? ""} ${each.message}`,
    ),
    listed(
      "An unsafe load would import",
      unusualImports,
      (name) => [element("code", "", name)],
      String,
    ),
  ];
}
