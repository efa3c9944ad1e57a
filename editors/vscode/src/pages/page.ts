import { randomUUID } from "node:crypto";
import * as vscode from "vscode";
import type { Change } from "../protocol/bindings";
import { messageOf } from "../protocol/errors";
import * as paths from "../protocol/paths";
import type { Tab } from "../targets";
import type { Row } from "../tree/rows";
import { showError, withoutIcons } from "../ui/messages";
import type { Workbench } from "../workbench";
import { ACTIONS, type FromPage, READS, type Subject, type ToPage } from "./messages";

const SETTLING_MS = 100;

/** The markup is fixed. Everything from a checkpoint arrives in messages and is set as text. */
function markup(webview: vscode.Webview, assets: vscode.Uri): string {
  const address = (name: string) =>
    webview.asWebviewUri(vscode.Uri.joinPath(assets, name)).toString();
  const nonce = randomUUID();
  const policy = `default-src 'none'; base-uri 'none'; form-action 'none'; style-src ${webview.cspSource}; script-src 'nonce-${nonce}'`;
  return `<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="${policy}">
<link rel="stylesheet" href="${address("style.css")}">
</head>
<body><main></main><script nonce="${nonce}" src="${address("page.js")}"></script></body>
</html>`;
}

/** The extension's side of one webview: it answers the page's reads and keeps it current. */
export class Page implements Tab {
  onGo: (session: string, path: string) => void = () => undefined;
  onRetry: () => void = () => undefined;
  private session: string | undefined;
  private checkpoint = "";
  private subject: Subject = { kind: "node", path: "/" };
  private notice: ToPage = { type: "opening", message: "" };
  private readonly asking = new Map<number, vscode.CancellationTokenSource>();
  private timer: NodeJS.Timeout | undefined;
  private isDisposed = false;

  constructor(
    private readonly bench: Workbench,
    readonly panel: vscode.WebviewPanel,
    home: vscode.Uri,
    private readonly isFileEditor = false,
  ) {
    const assets = vscode.Uri.joinPath(home, "out");
    panel.webview.options = { enableScripts: true, localResourceRoots: [assets] };
    panel.webview.html = markup(panel.webview, assets);
    const listeners = vscode.Disposable.from(
      panel.webview.onDidReceiveMessage((message: FromPage) =>
        this.receive(message).catch(showError),
      ),
      bench.daemon.onDidChangeState(() => bench.daemon.state === "ready" && this.redraw()),
      bench.sessions.onDidEdit((change) => {
        if (change.session === this.session) this.follow(change);
        else if (this.sessions.includes(change.session)) this.redraw();
      }),
      bench.sessions.onDidChangeFile(({ session }) => session === this.session && this.redraw()),
      bench.sessions.onDidChangeList(() => {
        if (!this.session) return;
        if (bench.sessions.get(this.session)) {
          // Its name gains a folder when a file of the same name is opened.
          if (bench.sessions.nameOf(this.session) !== this.checkpoint) this.redraw();
        } else if (isFileEditor) this.tell("failed", "This checkpoint has been closed.");
        else panel.dispose();
      }),
    );
    panel.onDidDispose(() => {
      this.isDisposed = true;
      listeners.dispose();
      this.stop();
    });
    bench.targets.watch(this);
  }

  get sessions(): string[] {
    const { session, subject } = this;
    if (!session) return [];
    const other = this.bench.sessions.all.find(
      ({ file }) => subject.kind === "diff" && subject.other === paths.inFile(file, "/"),
    );
    return other ? [session, other.session] : [session];
  }

  get node(): Row | undefined {
    const { session, subject } = this;
    if (!session || subject.kind !== "node" || subject.path === "/") return undefined;
    return this.bench.tree.at(session, subject.path);
  }

  show(session: string, subject: Subject): void {
    [this.session, this.subject] = [session, subject];
    this.draw(false);
  }

  tell(type: "opening" | "failed", message: string): void {
    [this.session, this.notice] = [undefined, { type, message }];
    this.draw(false);
  }

  private follow({ moves }: Change): void {
    const { subject } = this;
    if (subject.kind === "node")
      this.subject = { ...subject, path: paths.follow(subject.path, moves) };
    this.redraw();
  }

  private redraw(): void {
    clearTimeout(this.timer);
    this.timer = setTimeout(() => this.draw(true), SETTLING_MS);
  }

  private draw(isUpdate: boolean): void {
    this.stop();
    if (this.isDisposed) return;
    this.bench.targets.refresh();
    const { session, subject } = this;
    if (!session) return this.post(this.notice);
    const checkpoint = (this.checkpoint = this.bench.sessions.nameOf(session));
    if (!this.isFileEditor) {
      const node = subject.kind === "node" && paths.segments(subject.path).slice(-2).join("/");
      const prefix = { node: "", check: "Health of ", diff: "Differences in " }[subject.kind];
      this.panel.title = withoutIcons(node || prefix + checkpoint);
    }
    this.post({ type: "show", subject, checkpoint, isUpdate });
  }

  private stop(): void {
    clearTimeout(this.timer);
    for (const source of this.asking.values()) source.cancel();
    this.asking.clear();
  }

  private post(message: ToPage): void {
    if (!this.isDisposed) void this.panel.webview.postMessage(message);
  }

  private async receive(message: FromPage): Promise<void> {
    const { session, bench } = this;
    if (message.type === "ready") this.draw(false);
    else if (message.type === "focus") bench.targets.touch(this);
    else if (message.type === "retry") this.onRetry();
    else if (message.type === "reopen")
      await vscode.commands.executeCommand("workbench.action.reopenWithEditor");
    else if (message.type === "cancel") this.asking.get(message.id)?.cancel();
    else if (!session) return;
    else if (message.type === "ask") await this.answer(session, message);
    else if (message.type === "go") this.onGo(session, message.path);
    else if (message.type === "act" && ACTIONS.includes(message.action)) {
      await vscode.commands.executeCommand(`graftd.${message.action}`, bench.tree.at(session, "/"));
    }
  }

  private async answer(
    session: string,
    { id, method, params }: FromPage & { type: "ask" },
  ): Promise<void> {
    if (!READS.includes(method)) return;
    const source = new vscode.CancellationTokenSource();
    this.asking.set(id, source);
    const how = method === "check" ? "work" : "compute";
    const outcome = await this.bench.daemon[how](method, { ...params, session }, source.token).then(
      (result) => ({ result }),
      (error) => ({ error: messageOf(error) }),
    );
    if (this.asking.get(id) !== source) return;
    this.asking.delete(id);
    this.post({ type: "answer", id, ...outcome });
  }
}
