interface Tagged {
  $type: string;
  value: unknown;
}

const SPECIAL: Record<string, string> = { nan: "NaN", inf: "Inf", "-inf": "-Inf" };

/** To four significant digits, unless it is a whole number of a size that is exact. */
export function formatNumber(value: number | null): string {
  if (value === null) return "none";
  if (Number.isSafeInteger(value)) return String(value);
  const size = Math.abs(value);
  return size < 1e-3 || size >= 1e4 ? value.toExponential(3) : value.toPrecision(4);
}

/** A value as the protocol carries it, tagged if JSON has no exact form for it. */
export function formatValue(
  value: unknown,
  format: (value: number) => string = formatNumber,
): string {
  if (typeof value === "number") return format(value);
  if (typeof value !== "object" || value === null) return String(value);
  const { $type, value: body } = value as Tagged;
  if ($type !== "complex") return SPECIAL[String(body)] ?? String(body);
  const [real, imaginary = ""] = (body as unknown[]).map((part) => formatValue(part, format));
  return `${real}${imaginary.startsWith("-") ? "" : "+"}${imaginary}j`;
}

/** One notation for a column of figures, with three significant digits for the smallest. */
export function columnFormat(
  values: (number | null | undefined)[],
): (value?: number | null) => string {
  let [least, most] = [Infinity, 0];
  for (const size of values.map((value) => Math.abs(value ?? 0)))
    if (size) [least, most] = [Math.min(least, size), Math.max(most, size)];
  const isPlain = least >= 1e-3 && most < 1e5;
  const decimals = Math.max(2 - Math.floor(Math.log10(least)), 0);
  return (value) => {
    if (typeof value !== "number") return "";
    if (!value) return "0";
    return isPlain ? value.toFixed(decimals) : value.toExponential(2);
  };
}
