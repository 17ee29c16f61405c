"""Wrong clocks, stored readings and missing values, from readings to rows and incidents."""

from collections import Counter
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stream.batches.alerts import DeviceCommand
from stream.batches.readings import Readings
from stream.pipeline import Pipeline
from tests.windowing.harness import START_MS, GridHarness, make_config, make_message

STEP_MS, HOUR_STEPS, DAY_STEPS, RESET_STEPS = 10_000, 360, 8640, -26 * 365 * 8640
VALUES = np.random.default_rng(0).normal(0, 1, (1000, 2))


class Feed:
    """Sends the messages of one device to a pipeline. Times are steps after `START_MS`."""

    def __init__(self, **overrides):
        self.config = make_config(**{"channels": ["x", "y"], **overrides})
        self.pipeline, self.counts = Pipeline(self.config), Counter()
        self.row_steps, self.scores, self.alerts, self.evicted_devices = [], [], [], []

    def send_rows(self, steps, values=None, messages=None):
        """Send both channels at each of `steps`, by default as one message for each step."""
        steps = np.asarray(steps)
        values = VALUES[steps % len(VALUES)] if values is None else values
        messages = np.arange(len(steps)) if messages is None else messages
        readings = Readings(
            np.zeros(values.size, int), np.repeat(START_MS + STEP_MS * steps, 2),
            np.tile([0, 1], len(steps)), values.ravel(), np.repeat(messages, 2), ["a"],
        )  # fmt: skip
        return self.collect_results(self.pipeline.process_readings(readings))

    def send_live_rows(self, wall_steps, steps):
        """Send each of `steps` at its time in `wall_steps`, followed by two clock ticks."""
        for wall_step, step in zip(wall_steps, steps, strict=True):
            self.send_rows([step], VALUES[wall_step][None])
            for delay_ms in (500, 5000):
                now = START_MS + STEP_MS * int(wall_step) + delay_ms
                self.collect_results(self.pipeline.advance_clock(now))
        return self

    def flush_rows(self):
        return self.collect_results(self.pipeline.flush_open_rows())

    def restart_from_records(self):
        records = self.pipeline.store.export_records(np.array([0]))
        self.pipeline = Pipeline(self.config)
        self.pipeline.store.restore_records(["a"], records)
        return self

    def collect_results(self, results):
        self.counts.update(results.input_statistics.reading_counts)
        self.alerts += [alert for alert in results.alerts if alert.kind != "anomaly"]
        self.evicted_devices += results.evicted_devices
        for batch in results.scored_batches:
            self.row_steps += ((batch.rows.time - START_MS) // STEP_MS).tolist()
            self.scores += batch.scores.score.tolist()
        return self

    def list_events(self):
        return [(alert.kind, alert.event) for alert in self.alerts]

    def get_open_incidents(self):
        alerts = self.pipeline.get_open_incidents(np.array([0]))
        return [alert for alert in alerts if alert.kind != "anomaly"]


def shift_steps(shift, start, end, row_count=600):
    steps = np.arange(row_count)
    steps[start:end] += shift
    return steps


@pytest.mark.parametrize("close_when_complete", [False, True])
@pytest.mark.parametrize("count", [1, 2, 3])
@pytest.mark.parametrize("shift", [5 * HOUR_STEPS, DAY_STEPS, -HOUR_STEPS, RESET_STEPS])
def test_few_wrong_timestamps_lose_only_their_own_rows(shift, count, close_when_complete):
    feed = Feed(grid={"close_when_complete": close_when_complete})
    feed.send_rows(shift_steps(shift, 300, 300 + count)).flush_rows()
    assert feed.row_steps == [*range(300), *range(300 + count, 600)]
    assert np.isfinite(feed.scores[300:]).all()
    assert feed.alerts == []


def test_first_three_timestamps_may_be_wrong():
    assert Feed().send_rows(shift_steps(DAY_STEPS, 0, 3)).flush_rows().row_steps == [*range(3, 600)]


def test_scoring_continues_after_a_long_excursion_in_a_backlog():
    feed = Feed().send_rows(shift_steps(DAY_STEPS, 300, 350)).flush_rows()
    assert len(feed.row_steps) == 597
    assert np.isfinite(feed.scores[300:]).all()
    (alert,) = feed.get_open_incidents()
    assert "Its clock has jumped: its timestamps are 1d behind" in alert.summary


def test_reset_clock_is_an_incident_until_it_is_corrected():
    feed = Feed().send_rows(shift_steps(RESET_STEPS, 300, 400)).flush_rows()
    assert feed.row_steps == [*range(300), *range(303, 600)]
    assert np.isfinite(feed.scores[300:]).all()
    assert feed.list_events() == [("time_fault", "opened"), ("time_fault", "resolved")]


@pytest.mark.parametrize("shift", [5 * HOUR_STEPS, -HOUR_STEPS, RESET_STEPS])
def test_live_rows_keep_true_times_while_the_clock_is_wrong(shift):
    steps = shift_steps(shift, 300, 340, 380)
    feed = Feed().send_rows(steps[:295]).send_live_rows(range(295, 380), steps[295:]).flush_rows()
    assert set(feed.row_steps) >= {*range(300), *range(308, 380)}
    assert max(feed.row_steps) == 379
    assert np.isfinite(feed.scores[300:]).all()
    assert feed.list_events() == [("time_fault", "opened"), ("time_fault", "resolved")]


@pytest.mark.parametrize("skew", [0, 30, -30])
@pytest.mark.parametrize("wall_steps", [[*range(10), *range(500, 510)], range(0, 600, 60)])
def test_live_gap_is_no_clock_jump_whatever_the_constant_skew(wall_steps, skew):
    steps = [step + skew for step in wall_steps]
    feed = Feed().send_live_rows(wall_steps, steps).flush_rows()
    assert (feed.row_steps, feed.alerts) == (steps, [])


def test_stopped_clock_is_a_time_fault_and_not_silence():
    feed = Feed().send_live_rows(range(40), [*range(10), *[10] * 30])
    assert [alert.kind for alert in feed.get_open_incidents()] == ["time_fault"]
    assert "silence" not in dict(feed.list_events())


def test_stopped_clock_is_detected_while_its_row_stays_open():
    feed = Feed().send_rows(range(10))
    for second in range(200):
        feed.send_rows([10], VALUES[second][None])
        feed.collect_results(feed.pipeline.advance_clock(START_MS + 100_000 + 1000 * second))
    (alert,) = feed.alerts
    assert alert.summary.startswith("Its clock has stopped")


def test_resent_rows_are_not_scored_again():
    feed = Feed().send_rows([*range(300), *range(100, 400)]).flush_rows()
    assert feed.row_steps == [*range(400)]
    assert feed.list_events() == [("time_fault", "opened"), ("time_fault", "resolved")]


@pytest.mark.parametrize("live_count", [1, 3])
def test_stored_readings_fill_the_gap_after_a_few_live_ones(live_count):
    steps = [*range(100), *range(300, 300 + live_count), *range(100, 300), *range(303, 400)]
    feed = Feed().send_rows(steps).flush_rows()
    assert feed.row_steps == [*range(300), *range(303, 400)]


@pytest.mark.parametrize("order", ["ascending", "descending", "interleaved"])
def test_loss_of_stored_readings_is_an_incident(order):
    stored = np.arange(100, 300)[:: -1 if order == "descending" else 1]
    tail = np.arange(310, 510)
    middle = np.column_stack([stored, tail]).ravel() if order == "interleaved" else [*stored, *tail]
    feed = Feed().send_rows([*range(100), *range(300, 310), *middle, *range(510, 550)]).flush_rows()
    assert feed.row_steps == [*range(100), *range(300, 550)]
    assert feed.counts["late"] == 400
    assert feed.list_events() == [("time_fault", "opened"), ("time_fault", "resolved")]
    assert "late and not scored" in feed.alerts[0].summary


def test_reordered_messages_are_not_mistaken_for_a_clock_jump():
    steps = np.concatenate([np.arange(50) + 50 * message for message in (0, 3, 2, 1, 4)])
    feed = Feed().send_rows(steps, messages=np.arange(250) // 50).flush_rows()
    assert feed.row_steps == [*range(50), *range(150, 250)]
    assert feed.list_events()[0] == ("time_fault", "opened")


@pytest.mark.parametrize("close_when_complete", [False, True])
@pytest.mark.parametrize("order", ["newest first", "tag by tag", "shuffled"])
def test_order_within_a_message_does_not_matter(order, close_when_complete):
    cells = [(row, name) for name in "xy" for row in range(15)]
    if order != "tag by tag":
        keys = (
            np.random.default_rng(0).random(30) if order == "shuffled" else [*range(0, -15, -1)] * 2
        )
        cells = [cells[index] for index in np.argsort(keys)]
    messages = [
        b"[%s]"
        % b",".join(make_message(10 * (start + row), **{name: start + row}) for row, name in cells)
        for start in (0, 15, 30)
    ]
    harness = GridHarness(channels=["x", "y"], grid={"close_when_complete": close_when_complete})
    harness.send_messages(messages).flush_rows()
    assert harness.get_channel_values(0) == harness.get_channel_values(1) == [*range(45)]
    assert harness.input_statistics.reading_counts == {"used": 90}


def mask_values(selection, channels=(1,)):
    values = VALUES[:200].copy()
    for channel in channels:
        values[selection, channel] = np.nan
    return values


@pytest.mark.parametrize("channels", [(1,), (0, 1)])
def test_channel_without_numbers_is_a_sensor_fault(channels):
    values = mask_values(slice(50, 150), channels)
    feed = Feed().send_rows(range(70), values[:70]).restart_from_records()
    assert [alert.channels[0].channel for alert in feed.alerts] == ["xy"[c] for c in channels]
    assert feed.get_open_incidents() == feed.alerts
    feed.send_rows(range(70, 200), values[70:])
    assert sorted(feed.list_events()) == sorted(
        [("sensor_fault", "opened"), ("sensor_fault", "resolved")] * len(channels)
    )
    assert len({alert.id for alert in feed.alerts}) == len(channels)


def test_slow_and_held_channels_may_be_null_between_values():
    assert Feed().send_rows(range(200), mask_values(np.arange(200) % 10 > 0)).alerts == []
    held = Feed(channels={"x": {}, "y": {"hold": True}})
    assert held.send_rows(range(200), mask_values(slice(1, None))).alerts == []


def test_muted_device_opens_no_time_fault_until_the_mute_ends():
    feed = Feed().send_rows(range(100))
    mute = DeviceCommand(action="mute", pattern="a", time=START_MS, until=START_MS + 10**7)
    feed.pipeline.apply_command(mute)
    assert feed.send_rows(range(30)).alerts == []
    feed.pipeline.advance_clock(mute.until + 1)
    assert feed.send_rows(range(30, 60)).list_events() == [("time_fault", "opened")]


def make_faulty_feed(rng):
    """Return the steps and values of a feed with jumps, reordering, duplicates and outages."""
    segments, step, shift = [], 0, 0
    for fault in rng.choice(
        ["none", "jump", "fix", "outage", "stored", "resend", "shuffle", "wild"], 8
    ):
        count = int(rng.choice([1, 3, 5, 20, 45]))
        if fault in ("jump", "fix"):
            shift = 0 if fault == "fix" else rng.choice([6, -20, 500, -500, DAY_STEPS, RESET_STEPS])
        step += 100 * (fault == "outage")
        steps, step = shift + step + np.arange(count), step + count
        if fault == "stored":
            steps = np.roll(steps, rng.integers(1, 8))
        elif fault == "resend":
            steps = np.tile(steps, 2)
        elif fault == "shuffle":
            steps = rng.permutation(steps)
        elif fault == "wild":
            steps = steps + rng.integers(-DAY_STEPS, DAY_STEPS, count)
        segments.append(steps)
    steps = np.concatenate(segments)
    values, start = VALUES[steps % len(VALUES)], rng.integers(len(steps))
    values[start : start + rng.choice([0, 5, 40])] = np.nan
    return steps, values


@settings(max_examples=40)
@given(st.integers(0, 2**32), st.booleans())
def test_every_reading_is_counted_and_no_device_is_unscored_without_incident(
    seed, close_when_complete
):
    rng = np.random.default_rng(seed)
    steps, values = make_faulty_feed(rng)
    single, whole = (Feed(grid={"close_when_complete": close_when_complete}) for _ in range(2))
    unscored_count, restart_index = 0, rng.integers(len(steps))
    for index in range(len(steps)):
        row_count = len(single.row_steps)
        single.send_rows(steps[index : index + 1], values[index : index + 1])
        is_covered = len(single.row_steps) > row_count or single.get_open_incidents()
        unscored_count = 0 if is_covered else unscored_count + 1
        assert unscored_count <= 30
        if index == restart_index:
            single.restart_from_records()
    single.flush_rows()
    whole.send_rows(steps, values).flush_rows()
    assert single.counts.total() == values.size
    assert all(earlier < later for earlier, later in pairwise(single.row_steps))
    assert (single.row_steps, single.counts) == (whole.row_steps, whole.counts)
    assert single.alerts == whole.alerts
