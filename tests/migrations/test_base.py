from functools import partial

import pytest

from stream.migrations.base import StoredFormat, UnsupportedFormatError, rename_keys

EXAMPLE = StoredFormat(
    "example",
    [partial(rename_keys, names={"a": "b"}), partial(rename_keys, names={"b": "c", "a": "d"})],
)


@pytest.mark.parametrize(("version", "expected_key"), [(1, "c"), (2, "d"), (3, "a")])
def test_only_later_migrations_apply_in_order(version, expected_key):
    migrated = EXAMPLE.migrate_document({"a": 1, "other": 2}, version, "a file")
    assert migrated == {expected_key: 1, "other": 2}


def test_newer_version_is_refused_with_its_source():
    with pytest.raises(UnsupportedFormatError, match=r"4 in topic 'x': expected 1 to 3. Upgrade"):
        EXAMPLE.migrate_document({}, 4, "topic 'x'")


def test_version_zero_is_refused():
    with pytest.raises(UnsupportedFormatError, match="version 0"):
        EXAMPLE.check_version(0, "a file")
