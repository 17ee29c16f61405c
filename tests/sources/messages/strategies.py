"""Hypothesis strategies for corrupt messages."""

import json

from hypothesis import strategies as st

from testkit.message_formats import encode_json

_FIELD_NAMES = st.sampled_from(
    ["device", "ts", "time", "timestamp", "values", "fields", "tags", "labels", "name", "metrics",
     "schema", "payload", "id", "v", "q", "t", "value", "instance", "tag", "x", "y"]
)  # fmt: skip
_DOCUMENTS = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | _FIELD_NAMES | st.text(max_size=12),
    lambda children: (
        st.lists(children, max_size=3) | st.dictionaries(_FIELD_NAMES, children, max_size=6)
    ),
    max_leaves=12,
)


def _iter_locations(document):
    pairs = document.items() if isinstance(document, dict) else enumerate(document)
    for key, value in pairs:
        yield document, key
        if isinstance(value, dict | list):
            yield from _iter_locations(value)


@st.composite
def corrupt_message(draw, original):
    """Return arbitrary bytes or JSON, or `original` with some bytes or one value replaced."""
    kind = draw(st.integers(0, 4))
    if kind == 0:
        return draw(st.none() | st.binary(max_size=30) | _DOCUMENTS.map(encode_json))
    if kind == 1 or original[:1] not in b"[{":
        start = draw(st.integers(0, len(original)))
        return (
            original[:start]
            + draw(st.binary(max_size=4))
            + original[start + draw(st.integers(0, 4)) :]
        )
    document = json.loads(original)
    container, key = draw(st.sampled_from(list(_iter_locations(document))))
    container[key] = draw(_DOCUMENTS)
    return encode_json(document)
