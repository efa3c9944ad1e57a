import * as vscode from "vscode";
import { messageOf } from "../protocol/errors";
import { fileName } from "../protocol/units";
import { showError } from "../ui/messages";
import type { Workbench } from "../workbench";
import type { Bookmark, Subject } from "./messages";
import { Page } from "./page";

export const PAGE_TYPE = "graftd.page";

/** Editor tabs: one for each opened file, one inspector, and one for each kind of report. */
export class Panels
  implements vscode.CustomReadonlyEditorProvider, vscode.WebviewPanelSerializer<Bookmark>
{
  private readonly pages = new Map<Subject["kind"], Page>();

  constructor(
    private readonly bench: Workbench,
    private readonly home: vscode.Uri,
  ) {}

  inspect(session: string, path: string): void {
    this.report(session, { kind: "node", path });
  }

  /** Shows a subject in the tab of its kind. Back returns to `origin`, if a link there led here. */
  report(session: string | undefined, subject: Subject, origin?: Page): void {
    const { kind } = subject;
    const preserveFocus = kind === "node" && !origin;
    let page = this.pages.get(kind);
    if (!page) {
      const { Active, Beside } = vscode.ViewColumn;
      // The evaluation stays in sight, so other pages keep out of its column.
      const isCrowded = this.pages.get("eval")?.panel.active;
      const viewColumn = kind === "eval" ? Beside : isCrowded ? vscode.ViewColumn.One : Active;
      // No find widget: a panel that has one takes the focus from the tree as it is hidden.
      const panel = vscode.window.createWebviewPanel(
        PAGE_TYPE,
        "graftd",
        { viewColumn, preserveFocus },
        { retainContextWhenHidden: true },
      );
      page = this.adopt(panel, kind);
    }
    page.visit(session, subject, origin);
    // A reveal focuses the page anew, and a key that is pressed meanwhile is lost.
    if (page !== origin) page.panel.reveal(undefined, preserveFocus);
  }

  async deserializeWebviewPanel(panel: vscode.WebviewPanel, bookmark?: Bookmark): Promise<void> {
    if (!bookmark?.subject) return void panel.dispose();
    await this.load(this.adopt(panel, bookmark.subject.kind), bookmark);
  }

  openCustomDocument(uri: vscode.Uri): vscode.CustomDocument {
    return { uri, dispose: () => undefined };
  }

  resolveCustomEditor({ uri }: vscode.CustomDocument, panel: vscode.WebviewPanel): void {
    const page = this.pageIn(panel, true);
    // An old version from source control has the working file's path, and must not show as that.
    if (uri.scheme !== "file")
      return page.tell("failed", "graftd opens only files that are on disk.");
    const bookmark: Bookmark = { file: uri.fsPath, subject: { kind: "node", path: "/" } };
    this.load(page, bookmark, true).catch(showError);
  }

  /** Opens a bookmark's file and shows its subject, or else why the file does not open. */
  private async load(page: Page, bookmark: Bookmark, reveals = false): Promise<void> {
    const { file, subject } = bookmark;
    if (!file) return page.visit(undefined, subject);
    page.onRetry = () => void this.load(page, bookmark, reveals).catch(showError);
    page.tell("opening", `Opening ${fileName(file)}...`);
    let session;
    try {
      session = await this.bench.sessions.open(file);
    } catch (error) {
      page.tell("failed", messageOf(error));
      const health = await this.bench.daemon.work("check", { file }).catch(() => undefined);
      if (health?.salvageable) page.offerSalvage(file);
      return;
    }
    page.visit(session, subject);
    if (reveals) await this.bench.reveal(session, "/");
  }

  private adopt(panel: vscode.WebviewPanel, kind: Subject["kind"]): Page {
    const page = this.pageIn(panel);
    panel.iconPath = vscode.Uri.joinPath(this.home, "media", "graftd.svg");
    panel.onDidDispose(() => this.pages.get(kind) === page && this.pages.delete(kind));
    this.pages.set(kind, page);
    return page;
  }

  private pageIn(panel: vscode.WebviewPanel, isFileEditor = false): Page {
    const page = new Page(this.bench, panel, this.home, isFileEditor);
    page.onGo = (bookmark) => this.go(page, bookmark);
    return page;
  }

  private async go(origin: Page, { file, subject }: Bookmark): Promise<void> {
    const { sessions, tree } = this.bench;
    const session = file ? await sessions.open(file) : origin.sessions[0];
    if (!session) return;
    if (subject.kind !== "node") return this.report(session, subject, origin);
    const entry = await tree.lookUpWeight(session, subject.path);
    this.report(session, { ...subject, path: entry?.path ?? subject.path }, origin);
    if (entry) await this.bench.reveal(session, entry.path);
  }
}
