import { existsSync } from "node:fs";
import type * as vscode from "vscode";
import type { Daemon } from "./daemon";
import type { Sessions } from "./sessions";
import { showError } from "./ui/messages";

const FIRST_DELAY_MS = 300;
const POLL_MS = 1000;
const CALM_MS = 30_000;
const MOST_ATTEMPTS = 6;

/** Start a daemon again if it died. One that was told to stop stays stopped until it is needed. */
export function keepConnected(daemon: Daemon, sessions: Sessions): vscode.Disposable {
  let [attempts, lastLoss] = [0, 0];
  let timer: NodeJS.Timeout | undefined;

  function retry(): void {
    daemon.connect().catch((error) => {
      if (++attempts < MOST_ATTEMPTS) timer = setTimeout(retry, FIRST_DELAY_MS << attempts);
      else showError(error);
    });
  }

  function awaitDaemon(): void {
    if (daemon.state !== "stopped") return;
    if (existsSync(sessions.socket)) retry();
    else timer = setTimeout(awaitDaemon, POLL_MS);
  }

  const listener = daemon.onDidLoseConnection(() => {
    // `graftd daemon stop` closes every session and removes the socket. A death does not do both.
    const closedSessions = !sessions.all.length || Date.now() - sessions.announced < POLL_MS;
    attempts = Date.now() - lastLoss < CALM_MS ? attempts + 1 : 0;
    lastLoss = Date.now();
    clearTimeout(timer);
    timer = setTimeout(() => {
      if (daemon.state === "ready") return;
      if (closedSessions && !existsSync(sessions.socket)) {
        daemon.become("stopped");
        awaitDaemon();
      } else if (attempts < MOST_ATTEMPTS) retry();
      else daemon.become("failed");
    }, FIRST_DELAY_MS);
  });

  return {
    dispose() {
      listener.dispose();
      clearTimeout(timer);
    },
  };
}
