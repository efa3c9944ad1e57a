import * as vscode from "vscode";
import { messageOf } from "../protocol/errors";
import { fileName } from "../protocol/units";
import { showError } from "../ui/messages";
import type { Workbench } from "../workbench";
import type { Subject } from "./messages";
import { Page } from "./page";

/** Editor tabs: one for each opened file, one inspector, and one for each kind of report. */
export class Panels implements vscode.CustomReadonlyEditorProvider {
  private readonly pages = new Map<Subject["kind"], Page>();

  constructor(
    private readonly bench: Workbench,
    private readonly home: vscode.Uri,
  ) {}

  inspect(session: string, path: string): void {
    this.report(session, { kind: "node", path });
  }

  report(session: string, subject: Subject): void {
    const { kind } = subject;
    const preserveFocus = kind === "node";
    let page = this.pages.get(kind);
    if (!page) {
      const place = { viewColumn: vscode.ViewColumn.Active, preserveFocus };
      // No find widget: a panel that has one takes the focus from the tree as it is hidden.
      const options = { retainContextWhenHidden: true };
      const panel = vscode.window.createWebviewPanel("graftd.page", "graftd", place, options);
      panel.iconPath = vscode.Uri.joinPath(this.home, "media", "graftd.svg");
      panel.onDidDispose(() => this.pages.delete(kind));
      this.pages.set(kind, (page = this.pageIn(panel)));
    }
    page.show(session, subject);
    page.panel.reveal(undefined, preserveFocus);
  }

  openCustomDocument(uri: vscode.Uri): vscode.CustomDocument {
    return { uri, dispose: () => undefined };
  }

  resolveCustomEditor({ uri }: vscode.CustomDocument, panel: vscode.WebviewPanel): void {
    const page = this.pageIn(panel, true);
    page.onRetry = () => void this.open(page, uri).catch(showError);
    page.onRetry();
  }

  private async open(page: Page, uri: vscode.Uri): Promise<void> {
    // An old version from source control has the working file's path, and must not show as that.
    if (uri.scheme !== "file")
      return page.tell("failed", "graftd opens only files that are on disk.");
    page.tell("opening", `Opening ${fileName(uri.fsPath)}...`);
    let session;
    try {
      session = await this.bench.sessions.open(uri.fsPath);
    } catch (error) {
      return page.tell("failed", messageOf(error));
    }
    page.show(session, { kind: "node", path: "/" });
    await this.bench.reveal(session, "/");
  }

  private pageIn(panel: vscode.WebviewPanel, isFileEditor = false): Page {
    const page = new Page(this.bench, panel, this.home, isFileEditor);
    page.onGo = (session, path) => {
      this.inspect(session, path);
      this.revealIfThere(session, path).catch(showError);
    };
    return page;
  }

  private async revealIfThere(session: string, path: string): Promise<void> {
    const entry = await this.bench.tree.lookUp(session, path);
    if (entry) await this.bench.reveal(session, entry.path);
  }
}
