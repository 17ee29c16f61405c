"""Renders settings as YAML with comments."""

import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml
from pydantic import ByteSize

#: The comment paragraphs above a setting, by its path of keys. The empty path is the header.
YamlComments = dict[tuple[str, ...], list[str]]

_LINE_WIDTH = 100
#: YAML requires the explicit `? key` syntax for a key of more than 1,024 characters.
_MAX_IMPLICIT_KEY_LENGTH = 1000
#: Strings that need no quotes: identifiers and durations.
_PLAIN_STRING = re.compile(r"[A-Za-z_][\w.-]*|[1-9]\d*(?:ms|[smhdw])", re.ASCII)


def render_yaml(settings: dict[str, Any], comments: YamlComments) -> str:
    blocks = [_render_comment(comments.get((), []), "")]
    blocks += [_render_entry((key,), value, comments) for key, value in settings.items()]
    return "\n\n".join("\n".join(block) for block in blocks) + "\n"


def _render_entry(path: tuple[str, ...], value: Any, comments: YamlComments) -> Iterator[str]:
    indent, key = "  " * (len(path) - 1), _format_flow_value(path[-1])
    yield from _render_comment(comments.get(path, []), indent)
    if len(key) > _MAX_IMPLICIT_KEY_LENGTH:
        yield f"{indent}? {key}"
        key = ""
    if isinstance(value, dict) and value:
        yield f"{indent}{key}:"
        for child_key, child_value in value.items():
            yield from _render_entry((*path, child_key), child_value, comments)
    else:
        yield f"{indent}{key}: {_format_flow_value(value)}"


def _render_comment(paragraphs: list[str], indent: str) -> Iterator[str]:
    """Yield comment lines. Control characters are escaped, so no name can end the comment."""
    for paragraph in paragraphs:
        text = "".join(char if char.isprintable() else ascii(char)[1:-1] for char in paragraph)
        width = _LINE_WIDTH - len(indent) - 2
        for line in textwrap.wrap(text, width, break_on_hyphens=False) or [""]:
            yield f"{indent}# {line}".rstrip()


def _format_flow_value(value: Any) -> str:
    """Return `value` as one line of flow-style YAML."""
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_format_flow_value, value))}]"
    if isinstance(value, float) and value.is_integer() and abs(value) < 2**53:
        return str(int(value))
    if isinstance(value, ByteSize | Path):
        return _format_flow_value(int(value) if isinstance(value, ByteSize) else str(value))
    style = '"' if isinstance(value, str) and not _PLAIN_STRING.fullmatch(value) else None
    text = yaml.safe_dump(value, default_style=style, allow_unicode=True, width=float("inf"))
    return text.removesuffix("...\n").removesuffix("\n")
