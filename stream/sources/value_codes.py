"""The boolean words, missing-value markers and quality codes of both files and messages."""

import math
from collections.abc import Mapping
from typing import Any

#: Lower case. These are missing values, not parse errors.
MISSING_WORDS = [
    "", "-", "--", "---", "?", ".", "na", "n/a", "n.a.", "nan", "nat", "null", "none", "nil",
    "\\n", "<na>", "#n/a", "missing", "unavailable", "unknown",
]  # fmt: skip
#: Lower case.
BOOLEAN_WORDS = {"true": 1, "t": 1, "yes": 1, "on": 1, "false": 0, "f": 0, "no": 0, "off": 0}
#: The lowest of OPC DA's good quality codes, which end at 255.
OPC_DA_GOOD = 192
#: OPC UA's status codes are uncertain or bad from this value.
_OPC_UA_UNCERTAIN = 2**30


def parse_number(value: Any) -> float:
    """Return `value` as a float: 1 or 0 for `BOOLEAN_WORDS`, and NaN if it is not numeric."""
    if type(value) is str and (number := BOOLEAN_WORDS.get(value.strip().lower())) is not None:
        return number
    try:
        return float(value)
    except ValueError, TypeError, OverflowError:
        return math.nan


def is_good_quality(quality: str) -> bool:
    """Return whether `quality` is empty, true, 1, a word such as `good`, or good in OPC DA."""
    code, word = parse_number(quality), quality.strip().lower()
    return (
        not word
        or word.startswith(("good", "ok", "valid"))
        or code == 1
        or OPC_DA_GOOD <= code <= 255
    )


def is_bad_in_any_convention(quality: str) -> bool:
    """Return whether `quality` is bad even for a source whose good code is 0, as in OPC UA."""
    is_bad_word = quality.strip().lower().startswith(("bad", "false", "uncertain", "invalid"))
    return is_bad_word or parse_number(quality) >= _OPC_UA_UNCERTAIN


def is_known_quality_convention(code_counts: Mapping[str, int]) -> bool:
    """Return whether `is_good_quality` applies to a field that only has the name of a quality.

    It does if the field has `Good`, OPC DA's 192 or mostly good codes.
    """
    good_count = sum(count for code, count in code_counts.items() if is_good_quality(code))
    return 2 * good_count > sum(code_counts.values()) or any(
        code.lower().startswith("good") or parse_number(code) == OPC_DA_GOOD for code in code_counts
    )
