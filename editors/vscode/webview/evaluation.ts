/** A language model's perplexity on a text, measured again after each edit. */
import type { Evaluated, Outcomes } from "../src/protocol/bindings";
import { counted } from "../src/protocol/units";
import {
  bar,
  button,
  checkbox,
  type Child,
  element,
  figures,
  fill,
  header,
  notices,
  section,
} from "./elements";
import { ask, keep, kept } from "./host";
import { formatNumber } from "./numbers";
import { table } from "./table";

const SAMPLE_TOKENS = 20;
const TEXT = "The capital of France is Paris, and the capital of Italy is";

interface Trial {
  revision: number;
  unsaved: number;
  /** The last unsaved edit. */
  edit: string | undefined;
  evaluated: Evaluated;
  /** Against the saved model, if there are unsaved edits. */
  compared: Outcomes | undefined;
}

/** The form and its results. It outlasts a redraw, so that an edit does not disturb the typing. */
export class Evaluation {
  private readonly box = Object.assign(element("textarea", ""), {
    value: kept().text ?? TEXT,
    rows: 4,
    id: "text",
    ariaLabel: "Text to score",
  });
  private readonly result = element("div", "");
  private readonly history = element("div", "");
  private readonly form: HTMLElement;
  private request = new AbortController();
  private repeats = true;
  /** The text that was last submitted, which all the trials are of. */
  private text: string | undefined;
  private trials: Trial[] = [];

  constructor() {
    this.box.addEventListener("input", () => keep({ text: this.box.value }));
    this.box.addEventListener("keydown", (event) => {
      if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) this.submit();
    });
    const controls = element(
      "div",
      "controls",
      button("Evaluate", () => this.submit(), "primary"),
      checkbox("again after each edit", this.repeats, (checked) => (this.repeats = checked)),
    );
    this.form = element("div", "", this.box, controls);
  }

  /** The page's content, at first and after each edit. */
  draw(checkpoint: string): Child[] {
    if (this.text !== undefined && this.repeats) this.measure(this.text);
    else if (this.text !== undefined) fill(this.result, Promise.resolve([]));
    const heading = header(`Evaluation of ${checkpoint}`, [
      "as it is in the session, with any unsaved edits",
    ]);
    return [heading, this.form, this.result, this.history];
  }

  private submit(): void {
    if (this.box.value !== this.text) {
      [this.text, this.trials] = [this.box.value, []];
      this.history.replaceChildren();
    }
    this.measure(this.box.value, true);
  }

  private measure(text: string, isForced = false): void {
    this.request.abort();
    this.request = new AbortController();
    fill(
      this.result,
      this.trial(text, isForced, this.request.signal).then((trial) => {
        this.history.replaceChildren(this.trialsTable());
        return outcome(trial);
      }),
    );
  }

  private async trial(text: string, isForced: boolean, signal: AbortSignal): Promise<Trial> {
    const { revision, unsaved, changes } = await ask("status", {}, signal);
    const edit = changes.at(-1)?.command;
    const [last] = this.trials;
    const isKnown = last?.revision === revision && last.edit === edit;
    if (isKnown && !isForced) return last;
    const evaluated = await ask("eval", { text, generate: SAMPLE_TOKENS }, signal);
    const compared = unsaved
      ? await ask("compare", { text }, signal).catch((error: Error) => {
          evaluated.notices.push(`not compared with the saved model: ${error.message}`);
          return undefined;
        })
      : undefined;
    // The figures may be of a later edit than the one that they would be listed under.
    if ((await ask("status", {}, signal)).revision !== revision)
      return this.trial(text, isForced, signal);
    const trial = { revision, unsaved, edit, evaluated, compared };
    this.trials.splice(0, isKnown ? 1 : 0, trial);
    return trial;
  }

  private trialsTable(): HTMLElement {
    const most = Math.max(...this.trials.map(({ evaluated }) => evaluated.perplexity));
    const cells = ({ unsaved, edit, evaluated: { perplexity } }: Trial) => [
      unsaved
        ? element(
            "div",
            "",
            element("code", "", edit),
            unsaved > 1 && element("div", "muted", `after ${counted(unsaved - 1, "other edit")}`),
          )
        : "no unsaved edits",
      formatNumber(perplexity),
      bar(perplexity, most),
    ];
    return section("History", table(["state", ">perplexity", ""], this.trials, cells));
  }
}

function outcome({ evaluated, compared }: Trial): Child[] {
  const { perplexity, loss, tokens, generated, dtype, device } = evaluated;
  const tiles: [string, string][] = [["perplexity", formatNumber(perplexity)]];
  if (compared?.perplexity)
    tiles.push(
      ["as saved", formatNumber(compared.perplexity.before)],
      ["KL from saved", formatNumber(compared.kl)],
      ["same top token", `${(100 * (compared.agreement ?? 0)).toFixed(1)}%`],
    );
  return [
    figures(tiles),
    element(
      "p",
      "muted",
      `loss ${formatNumber(loss)} · ${counted(tokens, "token")} · ${dtype} on ${device}`,
    ),
    generated !== null && section("It goes on", element("pre", "", generated)),
    notices(evaluated),
  ];
}
