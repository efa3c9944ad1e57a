// A real VS Code server, with the packaged extension installed.
import { execFileSync, spawn } from "node:child_process";
import { randomUUID } from "node:crypto";
import { once } from "node:events";
import { mkdirSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { fileURLToPath } from "node:url";

const VSIX = fileURLToPath(new URL("../../graftd.vsix", import.meta.url));
const QUIET = {
  "workbench.startupEditor": "none",
  "workbench.enableExperiments": false,
  "workbench.tips.enabled": false,
  "workbench.secondarySideBar.defaultVisibility": "hidden",
  "workbench.reduceMotion": "on",
  "telemetry.telemetryLevel": "off",
  "extensions.autoUpdate": false,
  "extensions.autoCheckUpdates": false,
  "json.schemaDownload.enable": false,
  "chat.disableAIFeatures": true,
  "git.enabled": false,
  // Otherwise any program that opens a port on the machine raises a notification.
  "remote.autoForwardPorts": false,
  "terminal.integrated.gpuAcceleration": "off",
};
const SERVING =
  "--bind-addr 127.0.0.1:0 --disable-telemetry --disable-update-check --disable-proxy --disable-workspace-trust";

export class Server {
  password = randomUUID();

  constructor(workspace) {
    this.workspace = workspace;
    this.data = join(workspace.root, "data");
  }

  /** `scope` is User or Machine. */
  configure(scope, settings) {
    mkdirSync(join(this.data, scope), { recursive: true });
    writeFileSync(
      join(this.data, scope, "settings.json"),
      JSON.stringify({ ...(scope === "User" && QUIET), ...settings }),
    );
  }

  async start() {
    const [prefix, { root }] = [process.env.CODE_SERVER, this.workspace];
    if (!prefix) throw new Error("CODE_SERVER is not set; run `make test-editor`");
    const node = join(prefix, "bin/node");
    const words = [
      join(prefix, "share/code-server/out/node/entry.js"),
      "--user-data-dir",
      this.data,
      "--extensions-dir",
      join(root, "extensions"),
    ];
    const env = {
      ...this.workspace.env,
      PASSWORD: this.password,
      EXTENSIONS_GALLERY: "{}",
      NODE_TEST_CONTEXT: undefined,
    };
    for (const kind of ["CONFIG", "DATA", "CACHE", "STATE"])
      env[`XDG_${kind}_HOME`] = join(root, "xdg");
    execFileSync(node, [...words, "--install-extension", VSIX], { env, stdio: "pipe" });
    this.process = spawn(node, [...words, ...SERVING.split(" ")], { env, detached: true });
    return new Promise((resolve, reject) => {
      let log = "";
      const read = (text) => {
        const address = /http:\/\/127\.0\.0\.1:[1-9]\d*\//.exec((log += text));
        if (address) resolve(address[0]);
      };
      this.process.stdout.on("data", read);
      this.process.stderr.on("data", read);
      this.process.on("exit", () => reject(new Error(`code-server ended:\n${log}`)));
    });
  }

  async stop() {
    if (this.process?.exitCode !== null) return;
    process.kill(-this.process.pid, "SIGKILL");
    await once(this.process, "exit");
  }
}
