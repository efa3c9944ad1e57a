/** What every result carries. A daemon from before `warnings` leaves that out. */
export interface Noted {
  notices: string[];
  warnings?: string[];
}

/** Splits the notices into those that tell of harm and the rest. */
export function byHarm({
  notices,
  warnings = notices,
}: Noted): Record<"warnings" | "remarks", string[]> {
  return { warnings, remarks: notices.filter((notice) => !warnings.includes(notice)) };
}
