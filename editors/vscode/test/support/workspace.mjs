// A temporary folder of checkpoints with a daemon of its own, seen from a terminal.
import { execFile, spawn } from "node:child_process";
import { once } from "node:events";
import { mkdirSync, mkdtempSync, realpathSync, rmSync } from "node:fs";
import { tmpdir } from "node:os";
import { dirname, join } from "node:path";
import { fileURLToPath } from "node:url";
import { promisify } from "node:util";

const run = promisify(execFile);

export const GRAFTD =
  process.env.GRAFTD ?? fileURLToPath(new URL("../../../../.venv/bin/graftd", import.meta.url));

const PYTHON = join(dirname(GRAFTD), "python");

export class Workspace {
  root = realpathSync(mkdtempSync(join(tmpdir(), "graftd-editor-")));
  folder = join(this.root, "runs");
  env = { ...process.env, GRAFTD_HOME: join(this.root, "daemon") };

  constructor() {
    mkdirSync(this.folder);
  }

  /** One call of the command line. Gives its JSON result. */
  async graftd(...words) {
    const env = { ...this.env, GRAFTD_AUTHOR: "terminal" };
    const { stdout } = await run(GRAFTD, ["--json", ...words], { cwd: this.folder, env });
    return JSON.parse(stdout.trim().split("\n").pop());
  }

  async names(file, path) {
    return (await this.graftd(file, "ls", path)).entries.map((entry) => entry.name);
  }

  /** Runs the Python that graftd is installed in, which has torch. */
  async python(...words) {
    return (await run(PYTHON, words, { cwd: this.folder })).stdout.trim();
  }

  /** A script that keeps a batch open, so that others' edits wait, until it is killed. */
  async holdBatch(file) {
    const code =
      "import graftd, sys\nwith graftd.open(sys.argv[1]).batch():\n print(flush=True); input()";
    const script = spawn(PYTHON, ["-c", code, file], { cwd: this.folder, env: this.env });
    await once(script.stdout, "readable");
    return script;
  }

  async remove() {
    await this.graftd("daemon", "stop", "-f");
    rmSync(this.root, { recursive: true, force: true, maxRetries: 5 });
  }
}
