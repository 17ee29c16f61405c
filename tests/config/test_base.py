import pytest

from stream.config.base import format_duration, parse_duration


@pytest.mark.parametrize(
    ("text", "milliseconds", "canonical_text"),
    [("0", 0, "0s"), ("1.5s", 1500, "1500ms"), ("1h 30min", 5_400_000, "90m"),
     ("7d", 604_800_000, "1w")],
)  # fmt: skip
def test_duration_is_parsed_and_formatted(text, milliseconds, canonical_text):
    assert parse_duration(text) == milliseconds
    assert format_duration(milliseconds) == canonical_text


@pytest.mark.parametrize("text", [10, "10", "-1s", "1y", "", False, ["1s"]])
def test_duration_without_valid_unit_is_rejected(text):
    with pytest.raises(ValueError, match="invalid duration"):
        parse_duration(text)
