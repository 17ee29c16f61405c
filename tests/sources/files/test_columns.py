"""Detection of device, channel, label and excluded columns."""

from datetime import timedelta

import numpy as np
import pytest

from stream.errors import UserError
from tests.sources.files.sample_table import (
    CLEAN_CSV,
    HEADER,
    ROWS,
    START,
    format_csv,
    format_series_csv,
)

RNG = np.random.default_rng(0)
NOISE = RNG.normal(20, 2, 200).round(3).tolist()


def test_text_counter_and_undeclared_label_columns_are_excluded(read_content):
    table = read_content(
        format_series_csv(
            No=range(1, 201),
            x=NOISE,
            state=["idle", "busy"] * 100,
            constant=[5] * 200,
            on=["TRUE", "false"] * 100,
            anomaly=[0] * 199 + [1],
            blank=[""] * 200,
        )
    )
    assert table.config.channel_names == ["x", "constant", "on"]
    assert (table.devices, table.label) == (["device"], None)
    assert table.summary["left_out"] == {
        "No": "a row counter",
        "state": "text, such as 'idle'",
        "anomaly": "a label",
        "blank": "empty",
    }


@pytest.mark.parametrize("label_values", [(0, 1), (0.0, 1.0), ("", "yes"), ("Normal", "Attack")])
def test_labels_stay_aligned_after_sorting(label_values, read_content):
    rows = [[*row, label_values[row[3] > 1490]] for row in ROWS[::-1]]
    table = read_content(format_csv(rows, [*HEADER, "Truth"]), label="truth")
    assert table.config.channel_names == HEADER[2:]
    np.testing.assert_array_equal(table.label, table.values[:, 1] > 1490)


def test_invalid_cells_are_masked_and_reported(read_content):
    table = read_content(
        format_series_csv(x=["NA", "#DIV/0!", "1e999", "about 5", *NOISE[4:]], y=NOISE)
    )
    assert np.isnan(table.values[:, 0]).tolist() == [True] * 4 + [False] * 196
    assert "2 cells with no number masked, first '#DIV/0!' on line 3" in table.summary["notes"][0]


def test_mostly_offline_sensor_remains_a_channel(read_content):
    table = read_content(format_series_csv(x=["I/O Timeout"] * 150 + NOISE[:50], y=NOISE))
    assert table.config.channel_names == ["x", "y"]


def test_explicit_settings_override_detection(read_content):
    text = format_series_csv(
        No=range(200), x=NOISE, anomaly=[0, 1] * 100, line=["a"] * 100 + ["b"] * 100
    )
    table = read_content(text, "channels=[anomaly, 'no']", "step=5m", "input.device=line")
    assert (table.config.channel_names, table.config.step) == (["anomaly", "no"], 300_000)
    assert (table.devices, table.values[3].tolist()) == (["a", "b"], [1, 3])
    assert read_content(CLEAN_CSV, "input.ignore=[RPM]").config.channel_names == ["flow", "temp °C"]


def test_topic_config_reads_file_with_other_column_names(read_content):
    table = read_content(
        format_series_csv(x=NOISE),
        "input.time=ts",
        "input.device=pump",
        "input.time_format='%d.%m.%Y'",
    )
    assert (len(table), table.devices, table.config.input.time) == (200, ["device"], "ts")
    assert "no column 'ts'" in table.summary["notes"][0]


@pytest.mark.parametrize(
    "setting", ["channels=[flow, flux]", "file.time=[flux]", "file={channel: device, value: flux}"]
)
def test_missing_column_error_lists_available_columns(setting, read_content):
    with pytest.raises(UserError, match=r"'flux'.*'rpm'"):
        read_content(CLEAN_CSV, setting)


@pytest.mark.parametrize("name", ["Machine ID", "hostname", "Anlage"])
@pytest.mark.parametrize("delay", [0, 7], ids=["aligned", "offset"])
def test_device_column_is_detected_by_name_or_times(name, delay, read_content):
    rows = [[time + timedelta(minutes=delay * (d == "p2")), d, *rest] for time, d, *rest in ROWS]
    table = read_content(format_csv(rows, ["time", name, *HEADER[2:]]))
    assert (table.devices, table.config.step) == (["Kühler 1", "p2"], 3_600_000)


def test_device_ids_remain_strings(read_content):
    names = ["007", "7", 'say "hi"', "a\nb", "=cmd()", "NA"]
    rows = [[START + timedelta(index), name, index / 3] for index in range(5) for name in names]
    assert read_content(format_csv(rows, ["time", "device", "x"])).devices == sorted(names)


def test_numeric_device_column_is_detected(read_content):
    rows = [[time, len(device), *rest] for time, device, *rest in ROWS]
    table = read_content(format_csv(rows, ["time", "unit", *HEADER[2:]]))
    assert (table.devices, table.config.channel_names) == (["2", "8"], HEADER[2:])


def test_devices_with_composite_ids_are_not_averaged(read_content):
    rows = [[*row, hall] for row in ROWS for hall in ("north", "south")]
    text = format_csv(rows, [*HEADER, "hall"])
    table = read_content(text)
    assert table.devices == ["Kühler 1/north", "Kühler 1/south", "p2/north", "p2/south"]
    assert table.config.input.device_fields == ("device", "hall")
    assert read_content(text, "input.device=[hall, device]").devices[0] == "north/Kühler 1"
    with pytest.raises(UserError, match=r"differ in 'hall'.*\['device', 'hall'\]"):
        read_content(text, "input.device=device", "step=1h")
    assert len(read_content(text, "input.ignore=[hall]")) == 240


def test_long_format_keeps_duplicates_and_masks_bad_quality(read_content):
    lines = [
        (0, "b", 1, "Good"),
        (0, "a", 2, "Good"),
        (0, "a", 3, "Good"),
        (0, "mode", "auto", "Good"),
        (1, "a", 4, "Bad"),
        (1, "b", 5, "Good"),
    ]
    rows = [[START + timedelta(day), *rest] for day, *rest in lines]
    table = read_content(format_csv(rows, ["time", "sensor", "value", "quality"]))
    assert table.config.channel_names == ["a", "b"]
    np.testing.assert_array_equal(table.values, [[2, 1], [3, np.nan], [np.nan, 5]])
    assert table.summary["left_out"]["mode"] == "text"


def test_similar_tags_are_reported(read_content):
    table = read_content(
        format_series_csv(tag=["flow", "Flow.", "rpm"] * 9, value=NOISE[:27]), "step=1m"
    )
    assert table.config.channel_names == ["Flow.", "flow", "rpm"]
    assert "'Flow.', 'flow' look alike" in table.summary["notes"][0]


def test_rare_spelling_of_a_tag_is_merged(read_content):
    tags = ["Flow.", "rpm"] + ["flow", "rpm"] * 20
    table = read_content(format_series_csv(tag=tags, value=NOISE[:42]))
    assert (table.config.channel_names, table.values[0, 0]) == (["flow", "rpm"], NOISE[0])


def test_confident_sentinels_apply_unless_channels_are_configured(read_content):
    text = format_series_csv(x=[-200, -200, *NOISE[2:]], spiky=[999, 999, *NOISE[2:]])
    channels = read_content(text).config.channels
    assert (channels["x"].sentinels, channels["spiky"].sentinels) == ((-200,), ())
    configured = read_content(text, "channels=[x]")
    assert configured.config.channels["x"].sentinels == ()
    assert "Consider `sentinels: [-200.0]` for 'x'" in configured.summary["notes"][0]


@pytest.mark.parametrize(
    ("name", "rows", "channels", "step", "first_time", "last_time"),
    [
        ("as-saved/air-quality.csv", 9357, 13, 60, "2004-03-10T18:00", "2005-04-04T14:00"),
        ("as-saved/beijing.csv", 43824, 7, 60, "2010-01-01T00:00", "2014-12-31T23:00"),
        ("as-saved/machine-temperature.csv", 22695, 1, 5, "2013-12-02T21:15", "2014-02-19T15:25"),
        ("as-saved/tetouan.csv", 52416, 8, 10, "2017-01-01T00:00", "2017-12-30T23:50"),
        ("ett/ETTh1.csv", 17420, 7, 60, "2016-07-01T00:00", "2018-06-26T19:00"),
        ("servers/asd-omi-1.parquet", 12960, 19, 5, "2020-01-01T00:00", "2020-02-14T23:55"),
        ("skab/valve1-0.csv", 1147, 8, 1 / 60, "2020-03-09T10:14:33", "2020-03-09T10:34:32"),
    ],
)
def test_reads_public_datasets(
    name, rows, channels, step, first_time, last_time, public_data, read_content
):
    table = read_content((public_data / name).read_bytes())
    assert (table.values.shape, table.config.step) == ((rows, channels), round(step * 60_000))
    assert (
        table.time[[0, -1]].tolist()
        == np.array([first_time, last_time], "M8[ms]").astype(int).tolist()
    )
    sentinels = {channel.sentinels for channel in table.config.channels.values()}
    assert sentinels == ({(-200,)} if "air" in name else {()})


def test_opc_quality_codes_mask_readings(read_content):
    table = read_content(
        format_series_csv(tag="aaaa", value=[1.5, 0, 2.5, 3.5], quality=[192, 24, 216, 192])
    )
    assert table.values[:, 0].tolist() == [1.5, 2.5, 3.5]
    assert (
        len(read_content(format_series_csv(tag="aaa", value=[1.5, 0.5, 2.5], quality=[0, 0, 0])))
        == 3
    )


def test_unknown_ignored_column_is_reported(read_content):
    assert "no column 'rmp'" in read_content(CLEAN_CSV, "input.ignore=[rmp]").summary["notes"][0]
