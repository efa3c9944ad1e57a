/** A checkpoint's health, and its differences from another. */
import type { Difference } from "../src/protocol/bindings";
import { counted, formatCount, formatSize } from "../src/protocol/units";
import { type Child, element, figures, header, link, notices, section, table } from "./elements";
import { ask } from "./host";
import { formatNumber } from "./numbers";

export async function health(checkpoint: string): Promise<Child[]> {
  const { ok, findings, unusualImports, ...read } = await ask("check", {});
  const damaged = findings.filter(({ severity }) => severity === "damage").length;
  const verdict = ok ? "No damage" : `Damaged: ${counted(damaged, "problem")}`;
  return [
    header(`Health of ${checkpoint}`, [
      counted(read.tensors, "tensor"),
      formatSize(read.bytes),
      read.checksums > 0 && `${counted(read.checksums, "checksum")} verified`,
    ]),
    element("p", `banner ${ok ? "fine" : "error"}`, verdict),
    notices(read),
    findings.length > 0 &&
      section(
        "Findings",
        table([], findings, ({ severity, path, message }) => [
          element("span", severity === "damage" ? "bad" : "doubtful", severity),
          path && link(path),
          message,
        ]),
      ),
    unusualImports.length > 0 &&
      section(
        "An unsafe load would import",
        table([], unusualImports, (name) => [element("code", "", name)]),
      ),
  ];
}

function remark({ kind, old, before, after, changed, count, newNan, newInf }: Difference): Child {
  const parts = [
    kind === "renamed" && `was ${old}`,
    before !== after && [before, after].filter(Boolean).join(" → "),
    changed && count && `${formatCount(changed)} of ${formatCount(count)} differ`,
    newNan && `${formatCount(newNan)} new NaN`,
    newInf && `${formatCount(newInf)} new Inf`,
  ];
  return element("span", newNan || newInf ? "bad" : "", parts.filter(Boolean).join(", "));
}

export async function differences(checkpoint: string, other: string | null): Promise<Child[]> {
  const { ok, before, ...result } = await ask("diff", { other });
  const tally = (["changed", "added", "removed", "renamed"] as const).map(
    (kind): [string, string] => [
      kind,
      formatCount(result.differences.filter((each) => each.kind === kind).length),
    ],
  );
  const cells = (each: Difference) => [
    each.kind,
    each.kind === "removed" ? each.path : link(each.path),
    remark(each),
    ...[each.maxAbs, each.relativeNorm, each.cosine].map((figure) =>
      typeof figure === "number" ? formatNumber(figure) : "",
    ),
  ];
  const headings = ["", "path", "", ">largest", ">relative", ">cosine"];
  return [
    header(`Differences in ${checkpoint}`, [`from ${before}`]),
    notices(result),
    figures([...tally, ["unchanged tensors", formatCount(result.unchanged)]]),
    ok
      ? element("p", "banner fine", "No differences")
      : section("Differences", table(headings, result.differences, cells)),
  ];
}
