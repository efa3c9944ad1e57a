import { copyFileSync } from "node:fs";
import { build } from "esbuild";
import "./bindings.mjs";

const shared = { bundle: true, target: "es2022", logLevel: "warning" };
await build({
  ...shared,
  entryPoints: ["src/extension.ts"],
  outfile: "out/extension.js",
  platform: "node",
  external: ["vscode"],
});
await build({
  ...shared,
  entryPoints: { page: "webview/main.ts", style: "webview/style.css" },
  outdir: "out",
});
copyFileSync("../../LICENSE", "LICENSE");
