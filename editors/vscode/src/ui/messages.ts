import * as vscode from "vscode";
import { Code, hasCode, messageOf, MissingExecutable } from "../protocol/errors";

const LINE_CHARACTERS = 50;

/** Notifications and prompts turn `[label](command:...)` into a link that runs the command. */
export function withoutLinks(text: string): string {
  return text.replaceAll("](", "]\u200b(");
}

/** The status bar and pick lists turn `$(name)` into an icon. */
export function withoutIcons(text: string): string {
  return text.replaceAll("$(", "$\u200b(");
}

/** A notification is cut to one line unless it has a button, so a long one is given a button. */
function notify(severity: "showErrorMessage" | "showWarningMessage", text: string): void {
  const buttons = text.length > LINE_CHARACTERS ? ["Copy Message"] : [];
  void vscode.window[severity](withoutLinks(text), ...buttons).then(
    (chosen) => chosen && void vscode.env.clipboard.writeText(text),
  );
}

export function showError(error: unknown): void {
  if (hasCode(error, Code.cancelled)) return showDone("Cancelled");
  if (!(error instanceof MissingExecutable)) return notify("showErrorMessage", messageOf(error));
  void vscode.window
    .showErrorMessage(withoutLinks(error.message), "Set Path")
    .then((chosen) => chosen && vscode.commands.executeCommand("graftd.setPath"));
}

export function showNotices({ notices }: { notices: string[] }, subject?: string): void {
  if (!notices.length) return;
  notify("showWarningMessage", (subject ? `${subject}: ` : "") + notices.join("; "));
}

export function showDone(text: string): void {
  vscode.window.setStatusBarMessage(`$(check) ${withoutIcons(text)}`, 5000);
}

/** A refusal that the user may overrule, by a flag of the same method. */
export interface Override {
  code: number;
  flag: "force" | "lossy";
  button: string;
  isGranted?: () => boolean;
  /** A safer course, which is offered first and ends the attempt. */
  instead?: { question: string; button: string; run: () => Thenable<unknown> };
}

export type Flags = Partial<Record<Override["flag"], true>>;

async function agrees({ button, instead }: Override, refusal: unknown): Promise<boolean> {
  const chosen = await vscode.window.showWarningMessage(
    instead?.question ?? `${button}?`,
    { modal: true, detail: withoutLinks(messageOf(refusal)) },
    ...(instead ? [instead.button, button] : [button]),
  );
  if (instead && chosen === instead.button) await instead.run();
  return chosen === button;
}

/** Try without flags, and add each only when the user has read the refusal and agreed. */
export async function insisting<Result extends { notices: string[] }>(
  attempt: (flags: Flags) => Promise<Result>,
  ...overrides: Override[]
): Promise<Result | undefined> {
  const flags: Flags = {};
  for (;;) {
    try {
      const result = await attempt(flags);
      showNotices(result);
      return result;
    } catch (error) {
      const override = overrides.find(({ code, flag }) => hasCode(error, code) && !flags[flag]);
      if (!override) throw error;
      if (!override.isGranted?.() && !(await agrees(override, error))) return undefined;
      flags[override.flag] = true;
    }
  }
}
