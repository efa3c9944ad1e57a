/** Builders for the page. A string is always text, never markup. */
import { byHarm, type Noted } from "../src/protocol/notices";
import { send } from "./host";

export type Child = Node | string | false | null | undefined;

const FIRST_ROWS = 200;

function present(children: Child[]): (Node | string)[] {
  return children.filter((child) => typeof child === "string" || child instanceof Node);
}

export function element<Tag extends keyof HTMLElementTagNameMap>(
  tag: Tag,
  className: string,
  ...children: Child[]
): HTMLElementTagNameMap[Tag] {
  const made = document.createElement(tag);
  if (className) made.className = className;
  made.append(...present(children));
  return made;
}

export function button(label: string, press: () => void, className = ""): HTMLButtonElement {
  const made = element("button", className, label);
  made.addEventListener("click", press);
  return made;
}

export function link(path: string, label = path): HTMLElement {
  const made = button(label, () => send({ type: "go", path }), "link");
  made.role = "link";
  return made;
}

export function header(title: Child, facts: (string | false | null | undefined)[]): HTMLElement {
  return element(
    "header",
    "",
    element("h1", "", title),
    element("p", "muted", facts.filter(Boolean).join(" · ")),
  );
}

export function section(title: string, ...children: Child[]): HTMLElement {
  const made = element("section", "", element("h2", "", title), ...children);
  made.ariaLabel = title;
  return made;
}

export function figures(pairs: [label: string, value: string, className?: string][]): HTMLElement {
  const tiles = pairs.map(([label, value, className = ""]) =>
    element("div", className, element("dt", "", label), element("dd", "", value)),
  );
  return element("dl", "figures", ...tiles);
}

/** A heading that starts with `>` is a column of numbers. Long tables grow on request. */
export function table<Item>(
  headings: string[],
  items: Item[],
  cellsOf: (item: Item) => Child[],
): HTMLElement {
  const align = (column: number) => (headings[column]?.startsWith(">") ? "number" : "");
  const head = headings.map((text, column) => element("th", align(column), text.replace(">", "")));
  const body = element("tbody", "");
  const more = button("", grow, "link");

  function grow(): void {
    for (const item of items.slice(body.rows.length, body.rows.length + FIRST_ROWS)) {
      body.append(
        element(
          "tr",
          "",
          ...cellsOf(item).map((cell, column) => element("td", align(column), cell)),
        ),
      );
    }
    more.textContent = `Show more (${items.length - body.rows.length} left)`;
    more.hidden = body.rows.length === items.length;
  }

  grow();
  const top = headings.length > 0 && element("thead", "", element("tr", "", ...head));
  return element("div", "scrolls", element("table", "", top, body), more);
}

export function notices(result: Noted): HTMLElement {
  const { warnings, remarks } = byHarm(result);
  return element(
    "div",
    "",
    ...warnings.map((line) => element("p", "banner warning", line)),
    ...remarks.map((line) => element("p", "banner", line)),
  );
}

export function failure(error: unknown): HTMLElement {
  const made = element("p", "banner error", error instanceof Error ? error.message : String(error));
  made.role = "alert";
  return made;
}

/** Shows what `content` gives when it is ready. What was there stays, dimmed, until then. */
export function fill(place: HTMLElement, content: Promise<Child[]>): HTMLElement {
  place.ariaBusy = "true";
  void content
    .catch((error) => [failure(error)])
    .then((children) => {
      const focused = document.hasFocus() && document.activeElement?.id;
      place.replaceChildren(...present(children));
      if (focused) document.getElementById(focused)?.focus({ preventScroll: true });
      place.ariaBusy = "false";
    });
  return place;
}
