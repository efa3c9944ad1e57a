import { spawn } from "node:child_process";
import * as rpc from "vscode-jsonrpc/node";
import type { Method, ParamsOf, ResultOf } from "./bindings";
import { MissingExecutable } from "./errors";

export interface Progress {
  kind: "begin" | "report" | "end";
  message?: string;
  percentage?: number;
}

export interface Watch {
  token: rpc.CancellationToken;
  report: (progress: Progress) => void;
}

const AUTHOR = "VS Code";
const PROGRESS = new rpc.ProgressType<Progress>();
const MOST_COMPLAINT_CHARACTERS = 2000;

/** One connection to the daemon, through a `graftd daemon stdio` process. */
export class Link {
  /** The daemon's number for this connection. */
  client = 0;
  isOpen = true;
  /** Settles with the reason when the process has ended. */
  readonly ended: Promise<Error>;
  private readonly process;
  private readonly connection;
  private tokens = 0;

  constructor(executable: string) {
    const process = (this.process = spawn(executable, ["daemon", "stdio"]));
    let complaint = "";
    process.stderr.setEncoding("utf8").on("data", (text: string) => {
      complaint = (complaint + text).slice(-MOST_COMPLAINT_CHARACTERS);
    });
    this.ended = new Promise<Error>((resolve) => {
      process.on("error", () => resolve(new MissingExecutable(executable)));
      process.on("close", () =>
        resolve(new Error(complaint.trim() || "the graftd daemon has stopped")),
      );
    });
    this.connection = rpc.createMessageConnection(process.stdout, process.stdin);
    this.connection.listen();
    void this.ended.then(() => {
      this.isOpen = false;
      this.connection.dispose();
    });
  }

  async initialize(): Promise<this> {
    await Promise.race([new Promise((resolve) => this.process.once("spawn", resolve)), this.ended]);
    const params = { clientInfo: { name: "editor" }, author: AUTHOR };
    this.client = (await this.send<{ client: number }>("initialize", params)).client;
    return this;
  }

  async call<M extends Method>(
    method: M,
    params: ParamsOf<M>,
    watch?: Watch,
  ): Promise<ResultOf<M>> {
    if (!this.isOpen) throw await this.ended;
    if (!watch) return this.send(`graftd/${method}`, params);
    const workDoneToken = ++this.tokens;
    const listener = this.connection.onProgress(PROGRESS, workDoneToken, watch.report);
    try {
      return await this.send(`graftd/${method}`, { ...params, workDoneToken }, watch.token);
    } finally {
      listener.dispose();
    }
  }

  on<Event>(name: string, listener: (event: Event) => void): void {
    this.connection.onNotification(`graftd/${name}`, listener);
  }

  close(): void {
    this.isOpen = false;
    this.process.kill();
  }

  private async send<Result>(
    method: string,
    params: object,
    token = rpc.CancellationToken.None,
  ): Promise<Result> {
    try {
      return await this.connection.sendRequest<Result>(method, params, token);
    } catch (error) {
      // The daemon's own errors carry their kind. Any other is the transport's, and says little.
      if (
        error instanceof rpc.ResponseError &&
        (error.data || error.code === rpc.ErrorCodes.MethodNotFound)
      )
        throw error;
      this.close();
      throw await this.ended;
    }
  }
}
