"""Formats user-supplied values for error messages, notes and config comments."""

from collections.abc import Iterable


def quote_value(value: object) -> str:
    """Return `value` quoted, escaped to one line and truncated to 60 characters."""
    text = str(value)
    return repr(text if len(text) <= 60 else text[:57] + "...")


def format_names(names: Iterable[str]) -> str:
    """Return the first 20 of `names`, quoted and comma-separated, and the count of the rest."""
    names = list(names)
    suffix = f" and {len(names) - 20} more" if len(names) > 20 else ""
    return ", ".join(map(quote_value, names[:20])) + suffix


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
