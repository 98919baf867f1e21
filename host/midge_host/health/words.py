"""Quantities as people say them."""

YEARS_MAX = 100  # A node forecasts no further.


def duration(seconds: float) -> str:
    for unit, length in (("years", 365 * 86400), ("days", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * length:
            return f"{seconds // length:.0f} {unit}"
    return f"{seconds:.0f} s"


def years(count: float) -> str:
    return f"over {YEARS_MAX} years" if count >= YEARS_MAX else duration(count * 365 * 86400)


def size(count: float) -> str:
    for unit, length in (("GiB", 1 << 30), ("MiB", 1 << 20), ("KiB", 1 << 10)):
        if count >= length:
            return f"{count / length:.{int(count < 10 * length)}f} {unit}"
    return f"{count:.0f} B"


def messages(count: int) -> str:
    return f"{count:,} message{'s' * (count != 1)}"


def names(all_names: list[str], most: int = 4) -> str:
    rest = len(all_names) - most
    return ", ".join(map(repr, all_names[:most])) + f" and {rest} more" * (rest > 0)
