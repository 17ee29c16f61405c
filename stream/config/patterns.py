"""The shell-style patterns that select devices, in commands and in the config."""

from fnmatch import fnmatchcase


def matches_pattern(text: str, pattern: str) -> bool:
    """Return whether `text` matches. A name with `[` or `*` in it also matches itself."""
    return text == pattern or fnmatchcase(text, pattern)


def has_wildcard(pattern: str) -> bool:
    return any(character in pattern for character in "*?[")
