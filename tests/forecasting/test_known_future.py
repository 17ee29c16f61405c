import json

import numpy as np
import polars as pl
import pytest

from stream import api
from stream.batches.forecasts import Forecasts
from stream.batches.readings import Readings
from stream.config import Config
from stream.pipeline import Pipeline
from testkit.workers import read_outputs, run_worker_to_end
from tests.fixtures.models import START

SETTINGS = {
    "step": "10m",
    "channels": {"power": {}, "wind": {"known_future": True}},
    "model": {"compile": False},
    "forecast": {"horizon": 6, "every": 10},
    "learning": {"effort": 0.1},
}
STEP, ROW_COUNT, POWER, WIND = 600_000, 200, 0, 1
_RNG = np.random.default_rng(0)
WINDS = 8 + np.convolve(_RNG.standard_normal(ROW_COUNT + 23), np.ones(4), "valid")
POWERS = 1000 / (1 + np.exp(8 - WINDS)) + _RNG.normal(0, 10, len(WINDS))


def list_messages(lead=10):
    """Return one message (step, channel, value) per reading, with wind `lead` steps early."""
    messages = [(step, WIND, WINDS[step]) for step in range(lead)]
    for step in range(ROW_COUNT):
        messages += [(step + lead, WIND, WINDS[step + lead]), (step, POWER, POWERS[step])]
    return messages


def create_pipeline(**wind_settings):
    config = Config.from_settings(SETTINGS).with_overrides({"channels": {"wind": wind_settings}})
    return Pipeline(config)


def send_messages(pipeline, messages):
    steps, channels, values = map(np.array, zip(*messages, strict=True))
    sources = np.arange(len(steps))
    return pipeline.process_readings(
        Readings(0 * sources, START + STEP * steps, channels, 1.0 * values, sources, ["turbine"])
    )


def collect_forecasts(*results):
    batches = [batch for each in results for batch in each.scored_batches]
    return Forecasts.concatenate([batch.forecasts for batch in batches])


def compute_power_error(forecasts):
    late = forecasts[forecasts.origin >= START + 100 * STEP]
    targets = POWERS[(late.origin[:, None] - START) // STEP + np.arange(1, 7)]
    return np.abs(late.value[:, POWER] - targets).mean()


@pytest.fixture(scope="module")
def live_forecasts():
    return collect_forecasts(send_messages(create_pipeline(), list_messages()))


def test_future_values_cut_the_error_and_missing_ones_do_no_harm(live_forecasts):
    late, absent = (
        compute_power_error(collect_forecasts(send_messages(create_pipeline(), messages)))
        for messages in (list_messages(0), [each for each in list_messages() if each[1] == POWER])
    )
    assert compute_power_error(live_forecasts) < 0.55 * absent
    assert late < 1.15 * absent


def test_backtest_gives_the_live_forecasts(live_forecasts):
    power = np.where(np.arange(len(WINDS)) < 60, POWERS, np.nan)
    time = START + STEP * np.arange(len(WINDS))
    result = api.backtest(pl.DataFrame({"time": time, "power": power, "wind": WINDS}), SETTINGS)
    assert len(result.scores) == 60
    np.testing.assert_allclose(result.forecasts["value"], live_forecasts.value[:6].ravel(), 1e-6)


def test_forecasts_do_not_depend_on_batches_or_a_restart():
    messages = list_messages(lead=3)[:140]
    expected = collect_forecasts(send_messages(create_pipeline(), messages))
    pipeline, results = create_pipeline(), []
    for start in range(0, len(messages), 47):
        results.append(send_messages(pipeline, messages[start : start + 47]))
        records = pipeline.store.export_records(pipeline.find_slots(["turbine"]))
        pipeline = create_pipeline()
        pipeline.store.restore_records(["turbine"], records)
    np.testing.assert_array_equal(collect_forecasts(*results).value, expected.value)


def test_newer_value_replaces_the_older_and_a_late_one_is_rejected():
    messages = [(2, WIND, 5), (3, WIND, 6), (2, WIND, 7), (0, POWER, 1), (0, WIND, 9)]
    messages += [(step, POWER, 1) for step in (1, 2, 3, 4)] + [(0, WIND, 4)]
    results = send_messages(create_pipeline(), messages)
    assert collect_forecasts(results).value[0, WIND, 1:3].tolist() == [7, 6]
    rejections = results.input_statistics.rejections
    assert (rejections[-1].source_index, rejections[-1].reason) == (9, "late")


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, [350, 240, 130, 20]),
        ({"hold": True}, [350, 350, 350, 20]),
        ({"kind": "circular"}, [350, 0, 10, 20]),
    ],
)
def test_sparse_values_are_interpolated_or_held(settings, expected):
    messages = [(1, WIND, 350), (4, WIND, 20), *((step, POWER, 1) for step in range(5))]
    forecasts = collect_forecasts(send_messages(create_pipeline(**settings), messages))
    np.testing.assert_allclose(forecasts.value[0, WIND, :4], expected)


def test_full_buffer_drops_the_furthest_values_until_rows_close():
    pipeline = create_pipeline()
    schedule = [(step, WIND, step) for step in range(1040)]
    counts = send_messages(pipeline, schedule[::-1]).input_statistics.reading_counts
    assert counts == {"used": 1030, "wild_time": 10}
    results = send_messages(pipeline, [(step, POWER, 1) for step in range(20)])
    assert collect_forecasts(results).value[0, WIND].tolist() == [1, 2, 3, 4, 5, 6]
    assert not send_messages(pipeline, schedule[1030:]).input_statistics.rejections


def test_known_future_implies_input_only_and_excludes_counters():
    assert Config.from_settings(SETTINGS).channels["wind"].input_only
    with pytest.raises(api.UserError, match="excludes kind: counter"):
        create_pipeline(kind="counter")


def test_outage_persists_into_the_forecast():
    messages = [
        (step, channel, 0 if channel == POWER and step >= 175 else value)
        for step, channel, value in list_messages()
    ]
    forecasts = collect_forecasts(send_messages(create_pipeline(), messages))
    assert forecasts.value[-1, POWER].max() < 0.25 * POWERS[191:197].max()


@pytest.mark.service
def test_worker_takes_future_values_from_kafka(broker, live_forecasts):
    config = broker.make_config(**SETTINGS).with_overrides(
        {"input": {"time": "time", "device": "device"}, "learning": {"enabled": False}}
    )
    broker.create_topic(config.input.topics[0], 1)
    names = config.channel_names
    values = (
        json.dumps({"device": "turbine", "time": START + STEP * step, names[channel]: value})
        for step, channel, value in list_messages()
    )
    broker.send_messages(config.input.topics[0], ((b"turbine", each.encode()) for each in values))
    run_worker_to_end(config)
    outputs = read_outputs(broker, config, ["forecasts", "dead-letter"])
    assert outputs.keys() == {("forecasts", "turbine")}
    actual = [message["channels"]["power"]["value"] for message in outputs["forecasts", "turbine"]]
    np.testing.assert_allclose(actual, live_forecasts.value[:, POWER], atol=1)
