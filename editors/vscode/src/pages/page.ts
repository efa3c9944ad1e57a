import { randomUUID } from "node:crypto";
import { isDeepStrictEqual } from "node:util";
import * as vscode from "vscode";
import type { Change } from "../protocol/bindings";
import { messageOf } from "../protocol/errors";
import * as paths from "../protocol/paths";
import { fileName } from "../protocol/units";
import type { Tab } from "../targets";
import type { Row } from "../tree/rows";
import { showError, withoutIcons } from "../ui/messages";
import type { Workbench } from "../workbench";
import {
  type Action,
  ACTIONS,
  type Bookmark,
  type FromPage,
  isReport,
  READS,
  type Subject,
  type ToPage,
} from "./messages";

const SETTLING_MS = 100;
const MOST_STEPS_BACK = 100;
/** The daemon answers these in order, so they would hold up the main connection. */
const SLOW: string[] = ["check", "table", "timeline"];
/** These take the node on the page, and other actions its checkpoint. */
const ON_NODE: Action[] = ["compare", "setValue"];
const TITLES = {
  node: "",
  check: "Health of ",
  diff: "Differences in ",
  eval: "Evaluation of ",
  run: "Checkpoints of ",
};

/** A subject on a page. */
interface Place {
  page: Page;
  session: string | undefined;
  subject: Subject;
}

/** The same subject, after its nodes have moved. */
function followed(subject: Subject, moves: paths.Moves): Subject {
  if (subject.kind === "node") return { ...subject, path: paths.follow(subject.path, moves) };
  // A comparison with another file goes by names, so it stays where it is.
  if (subject.kind !== "diff" || !subject.other?.startsWith("::")) return subject;
  const other = "::" + paths.follow(subject.other.slice(2), moves);
  return { ...subject, other, path: paths.follow(subject.path, moves) };
}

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
<body><nav></nav><main></main><script nonce="${nonce}" src="${address("page.js")}"></script></body>
</html>`;
}

/** The extension's side of one webview: it answers the page's reads and keeps it current. */
export class Page implements Tab {
  onGo: (bookmark: Bookmark) => Promise<void> = () => Promise.resolve();
  onRetry: () => void = () => undefined;
  private session: string | undefined;
  private checkpoint = "";
  private subject: Subject = { kind: "node", path: "/" };
  /** Shown in place of the subject. */
  private notice: (ToPage & { message: string }) | undefined = { type: "opening", message: "" };
  /** A file that did not open, and has tensors to rescue. */
  private wreck: string | undefined;
  private trail: Place[] = [];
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
        this.follow(change);
        if (this.sessions.includes(change.session)) this.redraw();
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

  /** Shows a subject, and remembers the way back: to `origin`, or else to what was here. */
  visit(session: string | undefined, subject: Subject, origin: Page = this): void {
    if (!origin.notice && !origin.shows(session, subject)) {
      const place = { page: origin, session: origin.session, subject: origin.subject };
      this.trail = [...this.trail, place].slice(-MOST_STEPS_BACK);
    }
    this.show(session, subject);
  }

  tell(type: "opening" | "failed", message: string): void {
    [this.session, this.notice] = [undefined, { type, message }];
    this.draw(false);
  }

  offerSalvage(file: string): void {
    if (this.notice?.type !== "failed") return;
    [this.wreck, this.notice.isSalvageable] = [file, true];
    this.draw(false);
  }

  find(): boolean {
    if (this.notice || !isReport(this.subject)) return false;
    this.post({ type: "find" });
    return true;
  }

  private show(session: string | undefined, subject: Subject): void {
    [this.session, this.subject, this.notice] = [session, subject, undefined];
    this.draw(false);
  }

  private shows(session: string | undefined, subject: Subject): boolean {
    return session === this.session && isDeepStrictEqual(subject, this.subject);
  }

  /** The last place of the trail that is still there. */
  private previous(): Place | undefined {
    this.trail = this.trail.filter(
      ({ page, session }) => !page.isDisposed && (!session || this.bench.sessions.get(session)),
    );
    return this.trail.at(-1);
  }

  private back(): void {
    const place = this.previous();
    if (!place) return;
    this.trail.pop();
    const { page, session, subject } = place;
    if (page === this) return this.show(session, subject);
    // A report that is still on its page is not computed again.
    if (!page.shows(session, subject)) page.show(session, subject);
    page.panel.reveal();
    this.draw(true);
  }

  private nameOf({ session, subject }: Omit<Place, "page">): string {
    if (subject.kind !== "run") return this.bench.sessions.nameOf(session ?? "");
    const [first = "", ...more] = subject.run;
    return fileName(first) + (more.length ? ` and ${more.length} more` : "");
  }

  private titleOf(place: Omit<Place, "page">): string {
    const { subject } = place;
    const node = subject.kind === "node" && paths.segments(subject.path).slice(-2).join("/");
    return node || TITLES[subject.kind] + this.nameOf(place);
  }

  private follow({ session, moves }: Change): void {
    if (session === this.session) this.subject = followed(this.subject, moves);
    for (const place of this.trail)
      if (place.session === session) place.subject = followed(place.subject, moves);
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
    if (this.notice) return this.post(this.notice);
    const name = (this.checkpoint = this.nameOf({ session, subject }));
    if (!this.isFileEditor) this.panel.title = withoutIcons(this.titleOf({ session, subject }));
    const bookmark = { subject, file: this.bench.sessions.get(session)?.file };
    const previous = this.previous();
    this.post({ type: "show", bookmark, name, back: previous && this.titleOf(previous), isUpdate });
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
    if (message.type === "ready") this.draw(false);
    else if (message.type === "focus") this.bench.targets.touch(this);
    else if (message.type === "retry") this.onRetry();
    else if (message.type === "reopen")
      await vscode.commands.executeCommand("workbench.action.reopenWithEditor");
    else if (message.type === "cancel") this.asking.get(message.id)?.cancel();
    else if (message.type === "back") this.back();
    else if (message.type === "ask") await this.answer(message);
    else if (message.type === "go") await this.onGo(message);
    else if (message.type === "act" && ACTIONS.includes(message.action))
      await this.act(message.action);
  }

  private async act(action: Action): Promise<void> {
    const { session, wreck } = this;
    const node = ON_NODE.includes(action) && this.node;
    let target: Row | vscode.Uri | undefined;
    if (node) target = await this.bench.tree.current(node);
    else if (session) target = this.bench.tree.at(session, "/");
    else if (wreck) target = vscode.Uri.file(wreck);
    if (target) await vscode.commands.executeCommand(`graftd.${action}`, target);
  }

  private async answer({ id, method, params }: FromPage & { type: "ask" }): Promise<void> {
    if (this.notice || !READS.includes(method)) return;
    const { session, subject } = this;
    const source = new vscode.CancellationTokenSource();
    this.asking.set(id, source);
    const scope = subject.kind === "run" ? { run: subject.run } : { session };
    const how = SLOW.includes(method) ? "work" : "compute";
    const outcome = await this.bench.daemon[how](
      method,
      { ...params, ...scope },
      source.token,
    ).then(
      (result) => ({ result }),
      (error) => ({ error: messageOf(error) }),
    );
    if (this.asking.get(id) !== source) return;
    this.asking.delete(id);
    this.post({ type: "answer", id, ...outcome });
  }
}
