import * as vscode from "vscode";
import type { Entry } from "../protocol/bindings";
import { messageOf } from "../protocol/errors";
import { segments } from "../protocol/paths";
import { counted } from "../protocol/units";
import { factsOf, iconOf } from "../tree/appearance";
import { withoutIcons } from "../ui/messages";
import type { Workbench } from "../workbench";

const MOST_MATCHES = 200;
const TYPING_MS = 120;

interface Match extends vscode.QuickPickItem {
  entry: Entry;
}

/** Searches in the daemon while the user types, since the view holds only what is expanded. */
export function pickNode(
  { daemon, sessions }: Workbench,
  session: string,
  verb = "Find",
): Promise<Entry | undefined> {
  const picker = vscode.window.createQuickPick<Match>();
  const title = (picker.title = `${verb} in ${sessions.nameOf(session)}`);
  picker.placeholder = "Part of a name, path or dotted key, or a pattern such as layers.*.bias";
  let search = new vscode.CancellationTokenSource();
  let timer: NodeJS.Timeout | undefined;

  async function update(text: string, token: vscode.CancellationToken): Promise<void> {
    const key = segments(text).join(".");
    const name = /[*?{]/.test(key) ? key : `*${key}*`;
    let [matches, outcome]: [Entry[], string] = [[], ""];
    try {
      const { entries, total } = await daemon.compute(
        "find",
        { session, name, limit: MOST_MATCHES },
        token,
      );
      [matches, outcome] = [
        entries,
        counted(total, "node") +
          (total > entries.length ? `, the first ${entries.length} shown` : ""),
      ];
    } catch (error) {
      outcome = messageOf(error);
    }
    if (token.isCancellationRequested) return;
    picker.title = `${title}: ${outcome}`;
    picker.busy = false;
    picker.items = matches.map((entry) => ({
      label: withoutIcons(entry.path),
      description: withoutIcons((entry.value ? `gives ${entry.value} · ` : "") + factsOf(entry)),
      iconPath: iconOf(entry),
      alwaysShow: true,
      entry,
    }));
  }

  function stop(): void {
    clearTimeout(timer);
    search.cancel();
  }

  picker.onDidChangeValue((text) => {
    stop();
    const { token } = (search = new vscode.CancellationTokenSource());
    picker.busy = true;
    timer = setTimeout(() => void update(text.trim(), token), TYPING_MS);
  });
  picker.show();
  return new Promise((resolve) => {
    picker.onDidAccept(() => {
      if (!picker.selectedItems[0]) return;
      resolve(picker.selectedItems[0].entry);
      picker.hide();
    });
    picker.onDidHide(() => {
      stop();
      resolve(undefined);
      picker.dispose();
    });
  });
}
