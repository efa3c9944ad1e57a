import * as vscode from "vscode";
import type { Progress, Watch } from "../protocol/link";
import { withoutLinks } from "./messages";

const QUIET_MS = 700;

/** Shows a notification with a Cancel button, once the work has turned out to be long. */
export async function withProgress<Result>(
  run: (watch: Watch) => Promise<Result>,
  token?: vscode.CancellationToken,
): Promise<Result> {
  const source = new vscode.CancellationTokenSource();
  const listener = token?.onCancellationRequested(() => source.cancel());
  const started = Date.now();
  let bar: vscode.Progress<{ message: string; increment: number }> | undefined;
  let [isShown, filled] = [false, 0];

  function report({ kind, message = "", percentage = filled }: Progress): void {
    if (kind === "end" || Date.now() - started < QUIET_MS) return;
    if (!isShown) {
      isShown = true;
      const options = { location: vscode.ProgressLocation.Notification, cancellable: true };
      void vscode.window.withProgress(options, (progress, button) => {
        bar = progress;
        button.onCancellationRequested(() => source.cancel());
        return outcome.catch(() => undefined);
      });
    }
    bar?.report({ message: withoutLinks(message), increment: Math.max(percentage - filled, 0) });
    filled = Math.max(percentage, filled);
  }

  const outcome = run({ token: source.token, report });
  try {
    return await outcome;
  } finally {
    listener?.dispose();
    source.dispose();
  }
}
