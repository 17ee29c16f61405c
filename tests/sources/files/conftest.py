import numpy as np
import pytest

from stream.config import load_config
from stream.sources.files.reader import read_table


@pytest.fixture
def read_content(tmp_path):
    """Return a function that reads text or bytes as a file, with `--set` assignments."""

    def read_content(content, *assignments, label=None):
        path = tmp_path / "readings [1].dat"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_table(path, load_config(None, assignments), label)

    return read_content


@pytest.fixture
def assert_tables_equal():
    def assert_tables_equal(table, expected):
        assert [name.lower() for name in table.config.channels] == [
            name.lower() for name in expected.config.channels
        ]
        assert (table.devices, table.config.step) == (expected.devices, expected.config.step)
        order, expected_order = (np.lexsort([item.device, item.time]) for item in (table, expected))
        for name in ("device", "time", "values"):
            np.testing.assert_array_equal(
                getattr(table[order], name), getattr(expected[expected_order], name), name
            )

    return assert_tables_equal
