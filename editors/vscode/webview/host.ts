/** The page's line to the extension. */
import type { Bookmark, FromPage, READS, ToPage } from "../src/pages/messages";
import type { ParamsOf, ResultOf } from "../src/protocol/bindings";

/** VS Code keeps this while the window reloads. `text` is what was typed for an evaluation. */
type State = Partial<Bookmark> & { text?: string };

declare function acquireVsCodeApi(): {
  postMessage(message: FromPage): void;
  getState(): State | undefined;
  setState(state: State): void;
};

type Answer = ToPage & { type: "answer" };

const api = acquireVsCodeApi();
const waiting = new Map<number, (answer: Answer) => void>();
let asked = 0;

export function send(message: FromPage): void {
  api.postMessage(message);
}

export function kept(): State {
  return api.getState() ?? {};
}

export function keep(part: State): void {
  api.setState({ ...kept(), ...part });
}

/** Never settles if `signal` aborts or another subject is shown first. */
export function ask<M extends (typeof READS)[number]>(
  method: M,
  params: Omit<ParamsOf<M>, "session" | "run">,
  signal?: AbortSignal,
): Promise<ResultOf<M>> {
  if (signal?.aborted) return new Promise(() => undefined);
  const id = ++asked;
  signal?.addEventListener("abort", () => waiting.delete(id) && send({ type: "cancel", id }));
  send({ type: "ask", id, method, params });
  return new Promise((resolve, reject) => {
    waiting.set(id, ({ result, error }) =>
      error === undefined ? resolve(result as ResultOf<M>) : reject(new Error(error)),
    );
  });
}

export function listen(draw: (message: Exclude<ToPage, Answer>) => void): void {
  addEventListener("message", ({ data: message }: MessageEvent<ToPage>) => {
    if (message.type === "answer") {
      waiting.get(message.id)?.(message);
      waiting.delete(message.id);
    } else if (message.type === "find") {
      draw(message);
    } else {
      if (message.type === "show") keep({ file: undefined, ...message.bookmark });
      for (const id of waiting.keys()) send({ type: "cancel", id });
      waiting.clear();
      draw(message);
    }
  });
  send({ type: "ready" });
}
