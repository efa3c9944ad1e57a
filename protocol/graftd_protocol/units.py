"""Sizes and counts as people write them."""

from graftd_protocol.errors import UsageError

_UNITS = "KMGTP"


def parse_size(text: str | int) -> int:
    """Parse a size such as `500MB` or `2GiB`. As on Hugging Face, MB is decimal, MiB binary."""
    rest = str(text).strip().upper().removesuffix("B")
    base = 1024 if rest.endswith("I") else 1000
    rest = rest.removesuffix("I")
    power = _UNITS.find(rest[-1]) + 1 if rest else 0
    try:
        size = int(float(rest[:-1] if power else rest) * base**power)
    except (ValueError, OverflowError):
        size = -1
    if size < 0:
        raise UsageError(f"{text!r} is not a size; write it like 500MB or 2GiB")
    return size


def format_size(size: float) -> str:
    if size < 1000:
        return f"{size:.0f} B"
    for unit in _UNITS:
        size /= 1000
        if size < 999.95 or unit == _UNITS[-1]:
            break
    return f"{size:.1f} {unit}B"


def counted(count: int, noun: str) -> str:
    if count == 1:
        return f"1 {noun}"
    return f"{count:,} {noun[:-1]}ies" if noun.endswith("ry") else f"{count:,} {noun}s"


def listed(names: list[str], most: int = 6) -> str:
    rest = len(names) - most
    return ", ".join(names[:most]) + (f" and {rest:,} more" if rest > 0 else "")


def shortened(lines: list[str], most: int) -> list[str]:
    """The first lines, and then one that counts the rest."""
    return lines if len(lines) <= most else [*lines[:most], f"and {len(lines) - most:,} more"]
