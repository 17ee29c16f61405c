"""Parses the YAML of a config: text stays as typed, keys are unique, errors quote no content."""

import re
from typing import Any

import yaml

from stream.errors import UserError

_TAG_PREFIX = "tag:yaml.org,2002:"


class _HexadecimalInt(int):
    """An integer such as `0xFFFF`. Where a setting is text, it converts to its source text."""

    text: str

    def __str__(self) -> str:
        return self.text


class _DuplicateKeyError(yaml.MarkedYAMLError):
    pass


class _ConfigLoader(yaml.SafeLoader):
    """Leaves a scalar as text unless converting it is lossless.

    YAML 1.1 reads `on` as True, `010` as 8 and `1.10` as 1.1, whatever the setting's type.
    Validation converts the text instead, and only where a boolean or a number is expected.
    """

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        marks_by_key: dict[str, Any] = {}
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.tag != _TAG_PREFIX + "merge":
                key.tag = _TAG_PREFIX + "str"
                if first_mark := marks_by_key.get(key.value):
                    raise _DuplicateKeyError(context_mark=first_mark, problem_mark=key.start_mark)
                marks_by_key[key.value] = key.start_mark
        return node

    def construct_number(self, node: yaml.ScalarNode) -> int | float | str:
        text: str = node.value
        if re.fullmatch("0x[0-9a-fA-F]+", text):
            hexadecimal = _HexadecimalInt(text, 16)
            hexadecimal.text = text
            return hexadecimal
        number: int | float = yaml.SafeLoader.yaml_constructors[node.tag](self, node)
        return number if str(number) == text or text.lower().endswith((".inf", ".nan")) else text


for _name in ("int", "float"):
    _ConfigLoader.add_constructor(_TAG_PREFIX + _name, _ConfigLoader.construct_number)
for _name in ("bool", "timestamp", "value"):
    _ConfigLoader.add_constructor(_TAG_PREFIX + _name, lambda _, node: node.value)


def parse_yaml(text: str | bytes, source: str) -> Any:
    """Return the document in `text`, or raise a `UserError` that starts with `source`."""
    try:
        return yaml.load(text, _ConfigLoader)
    except RecursionError:
        raise UserError(f"{source} is nested too deeply.") from None
    except _DuplicateKeyError as error:
        raise UserError(
            f"{source} has a duplicate key{_format_location(error.problem_mark)}. "
            f"The first occurrence is{_format_location(error.context_mark)}."
        ) from None
    except yaml.reader.ReaderError as error:
        raise UserError(
            f"{source} is not valid YAML at offset {error.position}: {error.reason}."
        ) from None
    except (yaml.YAMLError, ValueError, IndexError) as error:
        # PyYAML's descriptions quote tags, aliases and characters, which may be part of a secret.
        location = _format_location(getattr(error, "problem_mark", None))
        raise UserError(
            f"{source} is not valid YAML{location}. Check the indentation and the brackets, "
            "replace tabs and no-break spaces, and quote values that contain special characters."
        ) from None


def _format_location(mark: Any) -> str:
    return f" at line {mark.line + 1}, column {mark.column + 1}" if mark else ""
