/** Sizes and counts, as the command line writes them. */

export function formatSize(bytes: number): string {
  if (bytes < 1000) return `${bytes} B`;
  let [size, unit] = [bytes / 1000, 0];
  for (; size >= 999.95 && unit < 4; unit++) size /= 1000;
  return `${size.toFixed(1)} ${"KMGTP"[unit]}B`;
}

export function formatCount(count: number): string {
  return count.toLocaleString("en-US");
}

export function counted(count: number, noun: string): string {
  return `${formatCount(count)} ${count === 1 ? noun : noun.replace(/ry$/, "rie") + "s"}`;
}

export function formatShape(shape: number[]): string {
  return `[${shape.join(", ")}]`;
}

export function fileName(file: string): string {
  return file.split("/").findLast(Boolean) ?? file;
}
