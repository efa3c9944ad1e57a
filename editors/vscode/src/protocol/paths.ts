/** Printed paths, as protocol/graftd_protocol/paths.py spells them. */

export type Moves = [string, string][][];

const SEGMENT = /(?:\\.|[^\\/])+/gsu;
const ESCAPE = /\\(x[0-9a-f]{2}|u[0-9a-f]{4}|U00[0-9a-f]{6}|.)/gsu;

export function segments(path: string): string[] {
  return path.match(SEGMENT) ?? [];
}

export function parent(path: string): string {
  return "/" + segments(path).slice(0, -1).join("/");
}

/** A directory as a destination, which receives nodes under their own names. */
export function inside(directory: string): string {
  return directory === "/" ? "/" : directory + "/";
}

/** A name that someone typed, made literal. */
export function escape(name: string): string {
  const text = name.replace(/[\\/*?[\]{},'"; :]/g, "\\$&");
  return name === "." || name === ".." ? "\\" + text : text;
}

/** A node of another checkpoint. */
export function inFile(file: string, path: string): string {
  return `${escape(file)}::${path}`;
}

export function lastName(path: string): string {
  return (segments(path).pop() ?? "").replace(ESCAPE, (_, code: string) =>
    /^[xuU]./.test(code) ? String.fromCodePoint(parseInt(code.slice(1), 16)) : code,
  );
}

export function isWithin(path: string, directory: string): boolean {
  return path === directory || path.startsWith(inside(directory));
}

/** Where a path is after each group of simultaneous moves in turn. */
export function follow(path: string, moves: Moves): string {
  for (const group of moves) {
    let [source, destination] = ["", ""];
    for (const move of group) {
      if (move[0].length > source.length && isWithin(path, move[0])) [source, destination] = move;
    }
    path = destination + path.slice(source.length);
  }
  return path;
}
