import type { Subject } from "../src/pages/messages";
import { button, type Child, element, failure, fill, header } from "./elements";
import { connections } from "./graph";
import { ask, listen, send } from "./host";
import { differences, health } from "./reports";
import { summary } from "./summary";
import { tensor, TensorChoices } from "./tensor";

const main = document.querySelector("main") as HTMLElement;
let choices = new TensorChoices();

async function node(path: string, checkpoint: string): Promise<Child[]> {
  const [entry] = (await ask("ls", { path, itself: true, long: true })).entries;
  if (!entry || entry.kind === "directory") return summary(path, checkpoint);
  const edges = entry.op ? connections(await ask("node", { path })) : [];
  if (entry.kind === "tensor") return [...tensor(entry, checkpoint, choices), ...edges];
  if (entry.op)
    return [
      header(entry.path, [checkpoint, entry.op, entry.note, entry.changed && "unsaved"]),
      ...edges,
    ];
  const { nodes } = await ask("cat", { path });
  return [
    header(entry.path, [checkpoint, entry.type, entry.note, entry.changed && "unsaved"]),
    element("pre", "", nodes[0]?.text),
  ];
}

function contentOf(subject: Subject, checkpoint: string): Promise<Child[]> {
  if (subject.kind === "node") return node(subject.path, checkpoint);
  return subject.kind === "check" ? health(checkpoint) : differences(checkpoint, subject.other);
}

// VS Code tells an extension when a tab is chosen, but not of a click in the one that is shown.
addEventListener("focus", () => send({ type: "focus" }));

// In a text box these keys undo typing, and must not reach VS Code, which would undo an edit.
document.addEventListener("keydown", (event) => {
  const isUndo = (event.ctrlKey || event.metaKey) && /^[zy]$/i.test(event.key);
  if (isUndo && event.target instanceof HTMLInputElement) event.stopPropagation();
});

listen((message) => {
  if (message.type === "show") {
    if (!message.isUpdate) {
      choices = new TensorChoices();
      scrollTo(0, 0);
    }
    fill(main, contentOf(message.subject, message.checkpoint));
  } else if (message.type === "opening") {
    fill(main, Promise.resolve([element("p", "muted", message.message)]));
  } else {
    const retry = button("Open Again", () => send({ type: "retry" }), "primary");
    const reopen = button("Open in Another Editor", () => send({ type: "reopen" }));
    fill(
      main,
      Promise.resolve([failure(message.message), element("div", "controls", retry, reopen)]),
    );
  }
});
