"""Label columns, and the splitting of a file by `groups`."""

import numpy as np
import polars as pl
import pytest

from stream.config import Config
from stream.errors import UserError
from stream.sources.files.reader import read_group_tables, read_table
from testkit.plant import PLANT_SETTINGS, make_plant_frame

PLANT, CONFIG = make_plant_frame(5), Config.from_settings(PLANT_SETTINGS)
PUMP_LABELS = [{"site": site, "type": "pump", "line": "2"} for site in ("north", "south")]


def test_labels_are_not_channels_and_empty_cells_keep_the_value():
    frame = PLANT.filter(type="pump").with_columns(pl.when(pl.int_range(60) < 6).then("line"))
    table = read_table(frame, Config.from_settings({"input": PLANT_SETTINGS["input"]}))
    assert table.config.channel_names == ["temp", "rpm", "vibration"]
    assert table.to_readings().device_labels == PUMP_LABELS


@pytest.mark.parametrize("layout", ["wide", "long"])
def test_each_group_gets_its_own_channels_and_step(layout):
    frame = PLANT
    if layout == "long":
        frame = frame.unpivot(index=PLANT.columns[:5], variable_name="tag").drop_nulls()
    groups = {name: {"match": {"type": name}} for name in ("pump", "oven", "fan")}
    tables = read_group_tables(frame, Config.from_settings(PLANT_SETTINGS | {"groups": groups}))
    assert {
        name: (each.config.step, set(each.config.channels)) for name, each in tables.items()
    } == {
        "pump": (10_000, {"temp", "rpm", "vibration"}),
        "oven": (60_000, {"temp", "gas"}),
    }
    assert tables.config.resolve_groups()["oven"].step == 60_000
    assert "No line matches group fan." in tables.summary["notes"]


def test_units_that_share_few_times_are_not_merged_by_site():
    frame = make_plant_frame(60).filter(pl.int_range(pl.len(), 0, -1).over("site", "unit") <= 60)
    assert read_table(frame, Config()).config.input.device == ("site", "unit")


def test_unmatched_lines_are_counted_and_their_devices_named():
    config = CONFIG.with_overrides({"groups": {"oven": {"match": {"site": "north"}}}})
    summary = read_group_tables(PLANT, config).summary
    assert (summary["lines"], summary["used"]) == (70, 65)
    assert summary["dropped"] == {"no matching group": 5}
    assert "These devices match no group: 'south/oven-1'." in summary["notes"]


@pytest.mark.parametrize("name_field", ["unit", "device"])
def test_exported_file_with_joined_ids_gives_the_same_tables(name_field):
    frame = PLANT.with_columns(device=pl.concat_str("site", "unit", separator="/")).drop("unit")
    config = CONFIG.with_overrides({"input": {"device": ["site", name_field]}})
    table, expected = (
        read_group_tables(frame, config)["pump"],
        read_group_tables(PLANT, CONFIG)["pump"],
    )
    assert (table.devices, table.device_labels) == (["north/pump-1", "south/pump-1"], PUMP_LABELS)
    np.testing.assert_array_equal(table.values, expected.values)


def test_topic_column_selects_the_group():
    config = Config.from_settings({"groups": {"hot": {"match": {"topic": "oven"}}}})
    assert len(read_group_tables(PLANT.rename({"type": "topic"}), config)["hot"]) == 10
    with pytest.raises(UserError, match="needs one in a column `topic`"):
        read_group_tables(PLANT, config)


@pytest.mark.parametrize(
    ("frame", "message"),
    [
        (PLANT.drop("type"), "the groups match on 'type', but the columns are"),
        (PLANT.with_columns(type=pl.lit("fan")), "no line matches a group"),
        (PLANT.drop("gas"), "In group oven: the configured channels 'gas' have no numeric"),
    ],
)
def test_error_names_the_cause(frame, message):
    with pytest.raises(UserError, match=message):
        read_group_tables(frame, CONFIG)
