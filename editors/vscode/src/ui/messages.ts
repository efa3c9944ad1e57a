import * as vscode from "vscode";
import { hasKind, type Kind, messageOf, MissingExecutable } from "../protocol/errors";
import { byHarm, type Noted } from "../protocol/notices";

const LINE_CHARACTERS = 50;

/** Notifications and prompts turn `[label](command:...)` into a link that runs the command. */
export function withoutLinks(text: string): string {
  return text.replaceAll("](", "]\u200b(");
}

/** The status bar and pick lists turn `$(name)` into an icon. */
export function withoutIcons(text: string): string {
  return text.replaceAll("$(", "$\u200b(");
}

/** A refusal without its advice for the command line, since a dialog has a button for that. */
export function withoutFlags(refusal: string): string {
  return refusal
    .replace(/(?:[;.] |\n)(?:add|use|`)[^;.\n]*? (?:-f|--lossy)\b[^;.\n]*/gi, "")
    .replace("Give a DEST", "Choose a destination");
}

/** A notification is cut to one line unless it has a button, so a long one is given a button. */
function notify(severity: `show${"Error" | "Warning" | "Information"}Message`, text: string): void {
  const buttons = text.length > LINE_CHARACTERS ? ["Copy Message"] : [];
  void vscode.window[severity](withoutLinks(text), ...buttons).then(
    (chosen) => chosen && void vscode.env.clipboard.writeText(text),
  );
}

export function showError(error: unknown): void {
  if (hasKind(error, "CancelledError")) return showDone("Cancelled");
  if (!(error instanceof MissingExecutable)) return notify("showErrorMessage", messageOf(error));
  void vscode.window
    .showErrorMessage(withoutLinks(error.message), "Set Path")
    .then((chosen) => chosen && vscode.commands.executeCommand("graftd.setPath"));
}

/** Shows what the daemon said of a checkpoint: harm as a warning, and the rest as information. */
export function showNotices(result: Noted, checkpoint: string): void {
  const { warnings, remarks } = byHarm(result);
  if (remarks.length) notify("showInformationMessage", `${checkpoint}: ${remarks.join("; ")}`);
  if (warnings.length) notify("showWarningMessage", `${checkpoint}: ${warnings.join("; ")}`);
}

export function showDone(text: string): void {
  vscode.window.setStatusBarMessage(`$(check) ${withoutIcons(text)}`, 5000);
}

/** Asks in a dialog, and gives the button that was chosen. */
export function confirm(
  question: string,
  detail: string,
  ...buttons: string[]
): Thenable<string | undefined> {
  const options = { modal: true, detail: withoutLinks(detail) };
  return vscode.window.showWarningMessage(withoutLinks(question), options, ...buttons);
}

/** A refusal that the user may overrule, by a flag of the same method. */
export interface Override {
  kind: Kind;
  flag: "force" | "lossy";
  button: string;
  /** A safer course, which is offered first and ends the attempt. */
  instead?: { question: string; detail: string; button: string; run: () => Thenable<unknown> };
}

export type Flags = Partial<Record<Override["flag"], true>>;

async function agrees(
  checkpoint: string,
  { button, instead }: Override,
  refusal: unknown,
): Promise<boolean> {
  const chosen = await confirm(
    `${checkpoint}: ${instead?.question ?? `${button}?`}`,
    [withoutFlags(messageOf(refusal)), instead?.detail].filter(Boolean).join("\n\n"),
    ...(instead ? [instead.button, button] : [button]),
  );
  if (instead && chosen === instead.button) await instead.run();
  return chosen === button;
}

/** Try without flags, and add each only when the user has read the refusal and agreed. */
export async function insisting<Result extends Noted>(
  checkpoint: string,
  attempt: (flags: Flags) => Promise<Result>,
  ...overrides: Override[]
): Promise<Result | undefined> {
  const flags: Flags = {};
  for (;;) {
    try {
      const result = await attempt(flags);
      showNotices(result, checkpoint);
      return result;
    } catch (error) {
      if (hasKind(error, "CancelledError") || error instanceof MissingExecutable) throw error;
      const override = overrides.find(({ kind, flag }) => hasKind(error, kind) && !flags[flag]);
      if (!override) throw new Error(`${checkpoint}: ${messageOf(error)}`, { cause: error });
      if (!(await agrees(checkpoint, override, error))) return undefined;
      flags[override.flag] = true;
    }
  }
}
