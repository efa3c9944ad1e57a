/** Builders for the page. A string is always text, never markup. */
import type { Action, Bookmark } from "../src/pages/messages";
import { byHarm, type Noted } from "../src/protocol/notices";
import { segments } from "../src/protocol/paths";
import { send } from "./host";

export type Child = Node | string | false | null | undefined;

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

export function svg<Tag extends keyof SVGElementTagNameMap>(
  tag: Tag,
  attributes: Record<string, string | number>,
  ...children: Child[]
): SVGElementTagNameMap[Tag] {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, String(value));
  made.append(...present(children));
  return made;
}

export function button(label: Child, press: () => void, className = ""): HTMLButtonElement {
  const made = element("button", className, label);
  made.addEventListener("click", press);
  return made;
}

export function action(label: string, name: Action, className?: string): HTMLElement {
  return button(label, () => send({ type: "act", action: name }), className);
}

export function checkbox(
  label: string,
  checked: boolean,
  change: (checked: boolean) => void,
): HTMLElement {
  const input = Object.assign(element("input", ""), {
    type: "checkbox",
    checked,
    id: label.replaceAll(" ", "-"),
  });
  input.addEventListener("change", () => change(input.checked));
  return element("label", "option", input, label);
}

/** A path that may wrap after its slashes. */
export function wrapping(path: string): HTMLElement {
  return element(
    "span",
    "path",
    ...path.split(/(?<=.\/)/).flatMap((part) => [part, element("wbr", "")]),
  );
}

export function linkTo(bookmark: Bookmark, label: Child, className = "link"): HTMLElement {
  const made = button(label, () => send({ type: "go", ...bookmark }), className);
  made.role = "link";
  return made;
}

/** A link to a node: of the page's checkpoint, or else of `file`. */
export function link(path: string, label = path, file?: string): HTMLElement {
  const made = linkTo({ subject: { kind: "node", path }, file }, wrapping(label));
  made.ariaLabel = label;
  return made;
}

/** A path in which each directory is a link. */
export function breadcrumbs(path: string): HTMLElement {
  const names = segments(path);
  const above = names.slice(0, -1).flatMap((name, depth) => {
    const subject = { kind: "node", path: "/" + names.slice(0, depth + 1).join("/") } as const;
    return [linkTo({ subject }, `${name}/`, "link crumb")];
  });
  return element("span", "", element("span", "muted", "/"), ...above, names.at(-1));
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

export function figures(pairs: [label: string, value: Child, className?: string][]): HTMLElement {
  const tiles = pairs.map(([label, value, className = ""]) =>
    element("div", className, element("dt", "", label), element("dd", "", value)),
  );
  return element("dl", "figures", ...tiles);
}

export function bar(part: number, whole: number): HTMLElement {
  const filled = element("span", "");
  filled.style.width = `${whole ? Math.min((100 * part) / whole, 100) : 0}%`;
  return element("span", "share", filled);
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
