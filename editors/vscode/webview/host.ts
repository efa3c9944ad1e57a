/** The page's line to the extension. */
import type { FromPage, READS, ToPage } from "../src/pages/messages";
import type { ParamsOf, ResultOf } from "../src/protocol/bindings";

declare function acquireVsCodeApi(): { postMessage(message: FromPage): void };

type Answer = ToPage & { type: "answer" };

const api = acquireVsCodeApi();
const waiting = new Map<number, (answer: Answer) => void>();
let asked = 0;

export function send(message: FromPage): void {
  api.postMessage(message);
}

/** Never settles if `signal` aborts or another subject is shown first. */
export function ask<M extends (typeof READS)[number]>(
  method: M,
  params: Omit<ParamsOf<M>, "session">,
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
    } else {
      for (const id of waiting.keys()) send({ type: "cancel", id });
      waiting.clear();
      draw(message);
    }
  });
  send({ type: "ready" });
}
