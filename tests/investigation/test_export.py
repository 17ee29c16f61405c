import time

import msgspec
import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

from stream import api
from stream.errors import UserError
from stream.investigation import parquet_export
from testkit.broker import find_free_ports
from testkit.plant import PLANT_SETTINGS, encode_plant_messages, make_plant_frame
from testkit.workers import invoke_cli, write_config_file
from tests.investigation.conftest import ROW_COUNT

MINUTE_MS = 60_000


def export_frame(directory, *arguments):
    invoke_cli("export", *arguments, "--out", directory / "export.parquet")
    frame = pl.read_parquet(directory / "export.parquet")
    return frame.with_columns(pl.col("time").dt.epoch("ms"))


@pytest.mark.service
def test_backtest_of_export_gives_the_live_incidents(
    broker, fleet, version, config, config_file, tmp_path
):
    frame = export_frame(tmp_path, config_file, "--since", "2026-01-01")
    assert_frame_equal(frame, fleet.generate_frame(0, ROW_COUNT), check_column_order=False)
    invoke_cli("models", "export", config_file, version.id, "--out", tmp_path / "serving.model")
    result = api.backtest(tmp_path / "export.parquet", config_file, tmp_path / "serving.model")
    live_alerts = broker.read_json(f"{config.name}.alerts")
    backtest_alerts = msgspec.json.decode(msgspec.json.encode(result.alerts))
    assert live_alerts
    assert sorted(backtest_alerts, key=str) == sorted(live_alerts, key=str)


@pytest.mark.service
def test_export_selects_by_event_time_and_device(fleet, config_file, tmp_path):
    period = "--since", "2026-01-05T01:00", "--until", "2026-01-05T02:00"
    frame = export_frame(tmp_path, config_file, *period, "--device", "*-0[12]")
    expected = fleet.generate_frame(6, 12).filter(pl.col("device") <= "pump-02")
    assert_frame_equal(frame, expected, check_column_order=False)
    with pytest.raises(UserError, match="have times from 2026-01-05 00:00:00 UTC"):
        export_frame(tmp_path, config_file, "--since", "1d")
    assert [path.name for path in tmp_path.glob("*export*")] == ["export.parquet"]


@pytest.mark.service
def test_export_of_single_readings_is_read_with_the_same_config(broker, tmp_path):
    fields = {"time": "ts", "device": "tags.host", "channel": "tag", "value": "v"}
    config = broker.make_config(
        step="1h", timezone="Europe/Berlin", channels=["a", "b"], input=fields
    )
    local_times = [f"2026-10-25T0{hour}:00:00" for hour in (1, 2, 2, 3)]
    broker.create_topic(config.input.topics[0], 2)
    broker.send_messages(
        config.input.topics[0],
        [
            (None, {"ts": local_time, "tags": {"host": "p1"}, "tag": tag, "v": index}, partition)
            for partition, tag in enumerate("ab")
            for index, local_time in enumerate(local_times)
        ],
    )
    config_file = write_config_file(config, tmp_path)
    frame = export_frame(tmp_path, config_file, "--since", "2026-01-01")
    assert frame["time"].diff().drop_nulls().to_list() == [60 * MINUTE_MS] * 3
    assert frame.drop("time").rows() == [("p1", index, index) for index in range(4)]
    scores = api.backtest(tmp_path / "export.parquet", config_file).scores
    assert scores["device"].to_list() == ["p1"] * 4


@pytest.mark.service
def test_export_of_groups_has_their_labels_and_channels(broker, tmp_path):
    config, plant = broker.make_config(**PLANT_SETTINGS), make_plant_frame(minutes=3)
    values, keys, _ = encode_plant_messages(plant)
    broker.create_topic(config.input.topics[0])
    broker.send_messages(config.input.topics[0], zip(keys, values, strict=True))
    config_file = write_config_file(config, tmp_path)
    frame = export_frame(tmp_path, config_file, "--since", "2026-01-01")
    expected = plant.with_columns(
        pl.col("line").cast(pl.String), device=pl.concat_str("site", "unit", separator="/")
    )
    assert_frame_equal(
        frame, expected.drop("unit").sort("time", "device"), check_column_order=False
    )
    scores = api.backtest(tmp_path / "export.parquet", config_file).scores
    assert dict(scores["group"].value_counts().rows()) == {"pump": 36, "oven": 6}


def test_shuffled_readings_are_pivoted_across_chunks(tmp_path, monkeypatch):
    monkeypatch.setattr(parquet_export, "_CHUNK_READING_COUNT", 512)
    index = np.random.default_rng(0).permutation(6000)
    readings = pl.DataFrame({"time": index // 6, "channel": index % 3, "value": 1.0 * index})
    readings = readings.with_columns(device=pl.Series(["a", "b"]).gather(index // 3 % 2))
    conflicting = readings.filter(value=0).with_columns(value=-1.0)
    with parquet_export.open_parquet_export(tmp_path / "out.parquet") as export:
        for chunk in pl.concat([readings, readings[:50], conflicting]).iter_slices(300):
            export.add_readings(chunk)
        assert export.write_table(["x", "y", "z"]) == 2001
    frame = pl.read_parquet(tmp_path / "out.parquet")
    assert frame.row(1)[1:] == ("a", -1, None, None)
    np.testing.assert_array_equal(frame.drop_nulls()["x", "y", "z"].to_numpy().ravel(), range(6000))


@pytest.mark.service
def test_prometheus_export_spans_more_points_than_one_request_allows(monitoring_stack, tmp_path):
    step_count, end_seconds = 12_000, int(time.time()) // 60 * 60 - 4 * 3600
    seconds = end_seconds - 60 * np.arange(step_count)[::-1]
    samples = [
        f'{name}{{instance="gateway",site="{site}",unit="1"}} {offset + index} {second}\n'
        for name, site, offset in (("rpm", "n", 0), ("rpm", "s", 0.25), ("temp", "n", 0.5))
        for index, second in enumerate(seconds)
    ]
    url = monitoring_stack.start_prometheus_with_samples("".join(samples))
    arguments = "--prometheus", url, "--since", "14d", "--step", "1m", "--query"

    frame = export_frame(tmp_path, *arguments, '{__name__=~"rpm|temp"}')
    frame = frame.filter(pl.col("time") <= 1000 * end_seconds)
    assert frame.columns == ["time", "device", "rpm", "temp"]
    np.testing.assert_array_equal(frame.filter(device="n")["time"], 1000 * seconds)
    np.testing.assert_array_equal(frame.filter(device="n")["temp"], np.arange(step_count) + 0.5)
    np.testing.assert_array_equal(frame.filter(device="s")["rpm"], np.arange(step_count) + 0.25)

    frame = export_frame(tmp_path, *arguments, "2 * rpm", "--device-label", "instance")
    assert frame.columns == ["time", "device", "value[site:n]", "value[site:s]"]
    assert frame.row(1)[1:] == ("gateway", 2, 2.5)
    for query, message in (("rpm{", r"refused the query.*parse error"), ("other", "no value")):
        with pytest.raises(UserError, match=message):
            export_frame(tmp_path, *arguments, query)


def test_prometheus_password_is_not_in_the_error(tmp_path):
    url = f"http://reader:Hunter2x@127.0.0.1:{find_free_ports(1)[0]}"
    with pytest.raises(UserError, match=r"Cannot reach Prometheus at http://127\.0\.0\.1") as error:
        export_frame(tmp_path, "--prometheus", url, "--query", "up", "--since=1d", "--step=1m")
    assert "Hunter2x" not in str(error.value)
