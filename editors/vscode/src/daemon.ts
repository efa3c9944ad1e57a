import { homedir } from "node:os";
import * as vscode from "vscode";
import type { Method, ParamsOf, ResultOf } from "./protocol/bindings";
import { MissingExecutable } from "./protocol/errors";
import { Link } from "./protocol/link";
import { withProgress } from "./ui/progress";

export type State = "connecting" | "ready" | "stopped" | "missing" | "failed";

export function executable(): string {
  const path = vscode.workspace.getConfiguration("graftd").get<string>("path")?.trim();
  return (path || "graftd").replace(/^~(?=\/)/, homedir());
}

/**
 * The editor's connections. A read waits for the edits before it on its connection, so the main
 * one only reads and listens, and everything that can take long borrows another.
 */
export class Daemon implements vscode.Disposable {
  state: State = "connecting";
  failure: unknown;
  /** Readies a new main connection, before any call uses it. */
  prepare: (link: Link) => Promise<void> = () => Promise.resolve();
  private readonly stateChanged = new vscode.EventEmitter<void>();
  readonly onDidChangeState = this.stateChanged.event;
  private readonly lost = new vscode.EventEmitter<void>();
  readonly onDidLoseConnection = this.lost.event;
  private readonly links = new Set<Link>();
  private main: Promise<Link> | undefined;
  private spare: Link | undefined;

  connect(): Promise<Link> {
    return (this.main ??= this.start());
  }

  owns(client: number): boolean {
    return [...this.links].some((link) => link.client === client);
  }

  async read<M extends Method>(method: M, params: ParamsOf<M>): Promise<ResultOf<M>> {
    return (await this.connect()).call(method, params);
  }

  /** A read that may take long, with progress that can be cancelled. */
  async compute<M extends Method>(
    method: M,
    params: ParamsOf<M>,
    token?: vscode.CancellationToken,
  ): Promise<ResultOf<M>> {
    const link = await this.connect();
    return withProgress((watch) => link.call(method, params, watch), token);
  }

  /** An edit, a save or other work that later calls on its connection would have to wait for. */
  async work<M extends Method>(
    method: M,
    params: ParamsOf<M>,
    token?: vscode.CancellationToken,
  ): Promise<ResultOf<M>> {
    await this.connect();
    const spare = this.spare?.isOpen ? this.spare : undefined;
    this.spare = undefined;
    const link = spare ?? (await this.spawn());
    try {
      return await withProgress((watch) => link.call(method, params, watch), token);
    } finally {
      // These two make their connection a client of a session, which only the main one should be.
      if (this.spare || method === "open" || method === "save") link.close();
      else this.spare = link;
    }
  }

  become(state: State): void {
    this.state = state;
    void vscode.commands.executeCommand("setContext", "graftd.state", state);
    this.stateChanged.fire();
  }

  dispose(): void {
    this.lost.dispose();
    for (const link of this.links) link.close();
  }

  private spawn(): Promise<Link> {
    const link = new Link(executable());
    this.links.add(link);
    void link.ended.then(() => this.links.delete(link));
    return link.initialize();
  }

  private async start(): Promise<Link> {
    this.become("connecting");
    let link;
    try {
      link = await this.spawn();
      await this.prepare(link);
    } catch (error) {
      link?.close();
      [this.main, this.failure] = [undefined, error];
      this.become(error instanceof MissingExecutable ? "missing" : "failed");
      throw error;
    }
    void link.ended.then(() => {
      this.main = undefined;
      this.become("connecting");
      this.lost.fire();
    });
    this.become("ready");
    return link;
  }
}
