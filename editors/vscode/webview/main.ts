import { isReport, type Subject, type ToPage } from "../src/pages/messages";
import { differences } from "./differences";
import {
  action,
  breadcrumbs,
  button,
  type Child,
  element,
  failure,
  fill,
  header,
} from "./elements";
import { Evaluation } from "./evaluation";
import { connections } from "./graph";
import { health } from "./health";
import { ask, listen, send } from "./host";
import { run, RunChoices } from "./run";
import { summary } from "./summary";
import { finder, type Order } from "./table";
import { tensor, TensorChoices } from "./tensor";

const CAT_WIDTH = 100;

/** What the user has chosen on the page, which outlasts a redraw after an edit. */
class Choices {
  readonly tensor = new TensorChoices();
  readonly run = new RunChoices();
  readonly order: Order = {};
  readonly evaluation = new Evaluation();
}

const main = document.querySelector("main") as HTMLElement;
const back = button("", () => send({ type: "back" }), "link back");
let choices = new Choices();
back.hidden = finder.hidden = true;
back.title = "Back (Alt+Left)";
document.querySelector("nav")?.append(back, finder);

async function node(path: string, checkpoint: string): Promise<Child[]> {
  const [entry] = (await ask("ls", { path, itself: true, long: true })).entries;
  if (!entry || entry.kind === "directory") return summary(path, checkpoint, choices.order);
  const edges = entry.op ? connections(await ask("node", { path })) : [];
  if (entry.kind === "tensor") return [...tensor(entry, checkpoint, choices.tensor), ...edges];
  const facts = [checkpoint, entry.op ?? entry.type, entry.note, entry.changed && "unsaved"];
  const heading = header(breadcrumbs(entry.path), facts);
  if (entry.op) return [heading, ...edges];
  const { nodes } = await ask("cat", { path, width: CAT_WIDTH });
  const controls = element("div", "controls", action("Set Value...", "setValue"));
  return [heading, controls, element("pre", "", nodes[0]?.text)];
}

async function contentOf(subject: Subject, name: string): Promise<Child[]> {
  switch (subject.kind) {
    case "node":
      return node(subject.path, name);
    case "check":
      return health(name);
    case "diff":
      return differences(name, subject, choices.order);
    case "eval":
      return choices.evaluation.draw(name);
    case "run":
      return run(name, subject.run, choices.run);
  }
}

function show(message: ToPage & { type: "show" }): void {
  const { subject } = message.bookmark;
  if (!message.isUpdate) {
    choices = new Choices();
    if (subject.kind === "node" && subject.position) choices.tensor.wanted = subject.position;
    finder.value = "";
    main.classList.remove("finding");
    scrollTo(0, 0);
  }
  back.textContent = `← ${message.back}`;
  back.hidden = !message.back;
  finder.hidden = !isReport(subject);
  fill(main, contentOf(subject, message.name));
}

// VS Code tells an extension when a tab is chosen, but not of a click in the one that is shown.
addEventListener("focus", () => send({ type: "focus" }));

// VS Code must not see these keys too: it would undo an edit, or go back among its own tabs.
document.addEventListener("keydown", (event) => {
  const isTyping = (event.target as Element).matches("input:not([type=checkbox]), textarea");
  const isUndo = (event.ctrlKey || event.metaKey) && /^[zy]$/i.test(event.key);
  if (isUndo && isTyping) event.stopPropagation();
  if (event.altKey && event.key === "ArrowLeft" && !isTyping && !back.hidden) {
    event.preventDefault();
    event.stopPropagation();
    back.click();
  }
});

// What is found would be below the charts, out of sight.
finder.addEventListener("input", () => main.classList.toggle("finding", finder.value !== ""));

listen((message) => {
  if (message.type === "show") return show(message);
  if (message.type === "find") {
    finder.focus();
    return finder.select();
  }
  back.hidden = finder.hidden = true;
  const controls = element(
    "div",
    "controls",
    button("Open Again", () => send({ type: "retry" }), "primary"),
    message.isSalvageable && action("Salvage...", "salvage"),
    button("Open in Another Editor", () => send({ type: "reopen" })),
  );
  const isOpening = message.type === "opening";
  const content = isOpening
    ? [element("p", "muted", message.message)]
    : [failure(message.message), controls];
  fill(main, Promise.resolve(content));
});
