"""Scores and alerts for irregular input, from raw bytes to results."""

import numpy as np
import pytest

from stream.autoconfig.input_detection import detect_input_config
from stream.batches.readings import Rows
from stream.batches.scores import Scores, ScoreStatus
from stream.config import Config
from stream.pipeline import Pipeline
from stream.sources.table import ReadingTable
from stream.warm_start import fit_table
from testkit.message_formats import (
    MESSAGE_ENCODERS,
    register_reading_schemas,
    serve_schema_registry,
)
from tests.windowing.harness import (
    START_MS,
    decode_messages,
    make_config,
    make_message,
    to_epoch_ms,
)

CHANNELS, ROW_COUNT, DAY_SECONDS = ["x", "y", "z"], 700, 86_400
SMALL_SETTINGS = {
    "model": {"context": 16, "compile": False},
    "forecast": {"horizon": 4, "lookback": 32},
    "learning": {"effort": 0.02},
}


def make_noise(seed=0):
    return np.random.default_rng(seed).normal(0, 1, (ROW_COUNT, 3)).round(3)


def make_small_config(**channels):
    return make_config(
        channels={name: channels.get(name, {}) for name in CHANNELS}, **SMALL_SETTINGS
    )


def train_version(values, **channels):
    times, config = to_epoch_ms(0) + 10_000 * np.arange(ROW_COUNT), make_small_config(**channels)
    return fit_table(ReadingTable(np.zeros(ROW_COUNT, int), times, values, None, ["a"], config, {}))


@pytest.fixture(scope="module")
def version():
    return train_version(make_noise(1))


def encode_rows(values, start_second=0, device="a"):
    lines = (dict(zip(CHANNELS, line, strict=True)) for line in values.tolist())
    return [make_message(start_second + 10 * row, device, **line) for row, line in enumerate(lines)]


class PipelineHarness:
    def __init__(self, version=None, config=None, **channels):
        self.config = config or make_small_config(**channels)
        self.pipeline, self.results = Pipeline(self.config), []
        if version:
            self.pipeline.activate_version(version)

    def send_messages(self, values, keys=None):
        self.results.append(
            self.pipeline.process_readings(decode_messages(self.config, values, keys)[0])
        )
        return self

    def advance_clock(self, *seconds):
        self.results += [self.pipeline.advance_clock(to_epoch_ms(second)) for second in seconds]
        return self

    def flush_rows(self):
        self.results.append(self.pipeline.flush_open_rows())
        return self

    @property
    def rows(self):
        return Rows.concatenate(
            [batch.rows for results in self.results for batch in results.scored_batches]
        )

    @property
    def scores(self):
        return Scores.concatenate(
            [batch.scores for results in self.results for batch in results.scored_batches]
        )

    @property
    def alerts(self):
        return [(alert.kind, alert.event) for results in self.results for alert in results.alerts]


def test_every_format_gives_same_scores_as_flat_json(version):
    lines = [dict(zip(CHANNELS, line, strict=True)) for line in make_noise().tolist()]
    scores = {}
    with serve_schema_registry() as registry:
        register_reading_schemas(registry, CHANNELS)
        base_config = Config.from_settings(
            {"step": "10s", "input": {"registry": {"url": registry.url}}, **SMALL_SETTINGS}
        )
        for name, encode_row in MESSAGE_ENCODERS.items():
            messages = [
                item
                for row, line in enumerate(lines)
                for item in encode_row("l.p", to_epoch_ms(10 * row), line)
            ]
            values, keys = map(list, zip(*messages, strict=True))
            config = detect_input_config(values[:60], keys[:60], [START_MS] * 60, base_config)
            scores[name] = (
                PipelineHarness(version, config)
                .send_messages(values, keys)
                .flush_rows()
                .scores.score
            )
    assert np.isfinite(scores["flat"][-100:]).all()
    for name in MESSAGE_ENCODERS:
        np.testing.assert_array_equal(scores[name], scores["flat"], name)


def test_other_channels_are_scored_while_one_is_missing(version):
    values = make_noise().astype(object)
    values[-4:, 1] = None, "NaN", "1e999", "n/a"
    values[-1, 2] = 40
    scores = PipelineHarness(version).send_messages(encode_rows(values)).flush_rows().scores
    assert (scores.score[-4:] >= 1).tolist() == [False, False, False, True]
    assert np.isfinite(scores.score[-4:]).all()
    assert scores.channel[-1, 0] == 2


def test_out_of_range_values_are_sensor_fault_not_anomaly(version):
    values = make_noise()
    values[-40::2, 0], values[-39::2, 0] = 85, -127
    harness = (
        PipelineHarness(version, x={"range": [-40, 60]})
        .send_messages(encode_rows(values))
        .flush_rows()
    )
    assert harness.alerts == [("sensor_fault", "opened")]
    assert harness.scores.score[-40:].max() < 1


def test_counter_glitch_and_reset_are_not_anomalous():
    values = make_noise()
    values[:, 0] = 123_456_789 + np.cumsum(100 + values[:, 0])
    version = train_version(values, x={"kind": "counter"})
    values[-60, 0] = 0
    values[-30:, 0] -= values[-30, 0]
    harness = (
        PipelineHarness(version, x={"kind": "counter"})
        .send_messages(encode_rows(values))
        .flush_rows()
    )
    assert harness.scores.score[-100:].max() < 1


@pytest.mark.parametrize(("level", "scale"), [(1e9, 1), (1e-9, 1e-10), (0, 1e6)])
def test_scores_are_invariant_to_offset_and_scale(version, level, scale):
    """The device is not the model's training device, whose units the model stores."""
    values = make_noise()
    values[-20, 0] = 12
    reference, scaled = (
        PipelineHarness(version)
        .send_messages(encode_rows(each, device="b"))
        .flush_rows()
        .scores.score
        for each in (1 + values, level + scale * values)
    )
    assert reference[-20] >= 1
    np.testing.assert_allclose(scaled[-200:], reference[-200:], rtol=0.01, atol=0.01)


def test_held_channel_is_neither_silent_nor_stuck(version):
    messages = [
        make_message(10 * row, x=x, y=y) for row, (x, y, _) in enumerate(make_noise().tolist())
    ]
    harness = PipelineHarness(version, z={"hold": True}).send_messages(
        [make_message(0, z=5), *messages[:600]]
    )
    for row in range(600, ROW_COUNT, 5):
        harness.send_messages(messages[row : row + 5]).advance_clock(10 * row + 45)
    assert (harness.alerts, set(harness.rows.values[:, 2])) == ([], {5})


def test_backlog_causes_no_late_readings_or_silence():
    harness, week = PipelineHarness(), 7 * DAY_SECONDS
    harness.send_messages(encode_rows(make_noise(), week - 10 * ROW_COUNT, "ahead")).send_messages(
        encode_rows(make_noise(), 0, "behind")
    )
    harness.send_messages(encode_rows(make_noise(), week - 10 * ROW_COUNT, "behind")).advance_clock(
        week, week + 30
    )
    assert len(harness.rows) == 3 * ROW_COUNT
    assert not any(results.input_statistics.rejections for results in harness.results)
    assert "silence" not in dict(harness.alerts)


def test_idle_device_is_flushed_then_reported_silent_then_evicted():
    harness = (
        PipelineHarness()
        .send_messages(encode_rows(make_noise()[:3]))
        .advance_clock(DAY_SECONDS, DAY_SECONDS + 3)
    )
    assert (len(harness.rows), harness.alerts) == (3, [])
    assert harness.advance_clock(DAY_SECONDS + 600).alerts == [("silence", "opened")]
    assert harness.advance_clock(9 * DAY_SECONDS).alerts[1:] == [("silence", "resolved")]
    assert harness.results[-1].evicted_devices == ["a"]


def test_scores_resume_after_long_gap(version):
    messages = encode_rows(make_noise()) + encode_rows(
        make_noise(2)[:60], 10 * ROW_COUNT + 21 * 3600
    )
    scores = PipelineHarness(version).send_messages(messages).flush_rows().scores
    assert (scores.status[-30:] == ScoreStatus.OK).all()
    assert np.nanmax(scores.score[-60:]) < 1


def test_circular_wraparound_is_normal_and_reversal_is_anomalous():
    values = make_noise()
    values[:, 0] = (3 * values[:, 0]) % 360
    version = train_version(values, x={"kind": "circular"})
    values[-1, 0] = 180
    scores = (
        PipelineHarness(version, x={"kind": "circular"})
        .send_messages(encode_rows(values))
        .flush_rows()
        .scores
    )
    assert scores.score[-100:-1].max() < 1 <= scores.score[-1]
