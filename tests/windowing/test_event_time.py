import logging

import numpy as np
import pytest

from stream.errors import UserError
from tests.windowing.harness import (
    START_MS,
    GridHarness,
    list_rejections,
    make_message,
    to_epoch_ms,
)

HOUR, DAY = 3600, 86_400


def test_jittered_readings_map_to_nearest_step():
    harness = GridHarness().send_values([0, 9.98, 10.01, 20.02, 51], [1, 2, 4, 5, 6]).flush_rows()
    assert harness.get_row_seconds() == [0, 10, 20, 50]
    assert harness.get_channel_values() == [1, 3, 5, 6]
    assert harness.input_statistics.reading_counts == {"used": 5}


@pytest.mark.parametrize(
    ("step", "step_seconds", "first_second"),
    [("1h", HOUR, 1800), ("1h", HOUR, 600), ("1d", DAY, -HOUR), ("1w", 7 * DAY, 4 * DAY),
     ("1m", 60, 2.125), ("100ms", 0.1, 0.05)],
)  # fmt: skip
def test_regular_timestamps_become_row_times(step, step_seconds, first_second):
    times = [first_second + row * step_seconds for row in (*range(40), 90, 91)]
    assert GridHarness(step=step).send_values(
        times
    ).flush_rows().get_row_seconds() == pytest.approx(times)


def test_each_device_keeps_its_own_phase():
    harness = (
        GridHarness()
        .send_values([3, 13, 23], device="a")
        .send_values([8, 18, 28], device="b")
        .flush_rows()
    )
    assert (harness.get_row_seconds("a"), harness.get_row_seconds("b")) == (
        [3, 13, 23],
        [8, 18, 28],
    )


def test_step_boundaries_realign_away_from_jitter():
    times = 5 + 10 * np.arange(300) + np.random.default_rng(0).uniform(-0.5, 0.5, 300)
    harness = GridHarness().send_values(times).flush_rows()
    assert harness.get_channel_values()[-270:] == list(range(30, 300))
    assert set(np.diff(harness.get_row_seconds()[-270:])) == {10}


@pytest.mark.parametrize("period", [10.01, 9.99])
def test_drifting_clock_slips_one_row_per_step_of_drift(period):
    times = period * np.arange(3000) + np.random.default_rng(0).uniform(-0.5, 0.5, 3000)
    harness = GridHarness().send_values(times).flush_rows()
    slip_count = (
        np.count_nonzero(np.diff(harness.get_row_seconds()) != 10)
        + 3000
        - len(harness.get_row_seconds())
    )
    assert slip_count == 3
    assert abs(harness.get_row_seconds()[-1] - times[-1]) < 10


def test_outlier_timestamps_are_rejected_without_affecting_rows():
    messages = [
        make_message(0, x=1),
        make_message(DAY, x=2),
        make_message(10, x=3),
        make_message(-START_MS / 1000, x=4),
    ]
    harness = (
        GridHarness()
        .send_messages([*messages, make_message(10, "b", x=5), make_message(20, x=6)])
        .flush_rows()
    )
    assert (
        harness.get_row_seconds(),
        harness.get_channel_values(),
        harness.get_row_seconds("b"),
    ) == ([0, 10, 20], [1, 3, 6], [10])
    assert sorted(list_rejections(harness.input_statistics)) == [(1, "wild_time"), (3, "wild_time")]
    assert harness.input_statistics.reading_counts == {"used": 4, "wild_time": 2}


def test_outlier_from_earlier_batch_is_rejected_with_its_values():
    harness = (
        GridHarness()
        .send_values([0, 10])
        .send_values([DAY], [61.5])
        .advance_clock(11, 15, 600)
        .restart_from_records()
        .send_values([20])
        .flush_rows()
    )
    (rejection,) = harness.input_statistics.rejections
    assert (rejection.source_index, rejection.device) == (-1, "a")
    assert "2026-01-02T00:00:00" in rejection.detail
    assert "x=61.5" in rejection.detail
    assert harness.get_row_seconds() == [0, 10, 20]


def test_rejected_outlier_does_not_block_later_row_at_its_time():
    times = [0, 100, *range(10, 200, 10)]
    harness = GridHarness().send_values(times).flush_rows()
    assert list_rejections(harness.input_statistics) == [(1, "wild_time")]
    assert harness.get_row_seconds() == list(range(0, 200, 10))


@pytest.mark.parametrize(
    ("times", "outlier_index"), [([DAY, 0, 10, 20], 0), ([0, -DAY, 10, 20], 1)]
)
def test_outlier_among_first_two_timestamps_is_rejected(times, outlier_index):
    harness = GridHarness().send_values(times).flush_rows()
    assert (harness.get_row_seconds(), list_rejections(harness.input_statistics)) == (
        [0, 10, 20],
        [(outlier_index, "wild_time")],
    )


def test_message_with_several_outliers_is_rejected_once():
    records = [
        make_message(second, x=1) for second in (0, DAY, 10, 2 * DAY, 20, -START_MS / 1000, 30)
    ]
    harness = GridHarness().send_values([-40, -30, -20, -10])
    harness.send_messages([b"[%s]" % b",".join(records), make_message(40, x=1)])
    assert (
        list_rejections(harness.input_statistics),
        harness.input_statistics.reading_counts["wild_time"],
    ) == ([(0, "wild_time")], 3)


def test_sorted_input_has_no_outliers():
    times = [0, 3 * DAY, 3 * DAY + 10, 9 * DAY, 700 * DAY, 700 * DAY + 10, 900 * DAY]
    harness = GridHarness().send_values(times).flush_rows()
    assert (harness.get_row_seconds(), harness.input_statistics.rejections) == (times, [])


def test_readings_within_grace_are_reordered_and_older_ones_rejected():
    harness = (
        GridHarness()
        .send_values([10, 20, 40, 30], [1, 2, 4, 3])
        .send_values([-HOUR, 10 - HOUR, 20 - HOUR])
    )
    harness.send_values([50], [5]).flush_rows()
    assert harness.get_channel_values() == [1, 2, 3, 4, 5]
    assert list_rejections(harness.input_statistics) == [(0, "late"), (1, "late"), (2, "late")]
    assert harness.input_statistics.reading_counts == {"used": 5, "late": 3}


def test_grace_is_configurable_and_bounded():
    times = [0, 10, 30, 40, 50, 60, 70, 20]
    assert GridHarness().send_values(times).input_statistics.reading_counts["late"] == 1
    assert GridHarness(grid={"grace": "45s"}).send_values(
        times
    ).flush_rows().input_statistics.reading_counts == {"used": 8}
    with pytest.raises(UserError, match=r"grid\.grace"):
        GridHarness(grid={"grace": "1d"})


def test_duplicate_is_counted_but_distinct_value_at_same_time_is_aggregated():
    harness = GridHarness(channels={"x": {"aggregate": "sum"}})
    harness.send_values([0, 1, 0, 1, 1], [5, 6, 5, 6, 7]).flush_rows().send_values([1], [7])
    assert harness.get_channel_values() == [18]
    assert (harness.input_statistics.reading_counts, harness.input_statistics.rejections) == (
        {"used": 3, "duplicate": 3},
        [],
    )


def test_slow_device_triggers_step_warning(caplog):
    with caplog.at_level(logging.WARNING):
        harness = GridHarness(step="1m").send_values([600 * row for row in range(30)]).flush_rows()
    (record,) = caplog.records
    assert "warm-up may never end. `step: 10m` matches" in record.getMessage()
    assert len(harness.get_row_seconds()) == 30


def test_single_long_gap_triggers_no_step_warning(caplog):
    times = [60 * row for row in (*range(10), *range(1270, 1280))]
    harness = GridHarness(step="1m").send_values(times).flush_rows()
    assert (harness.get_row_seconds(), caplog.records) == (times, [])


class TestCloseWhenComplete:
    def make_harness(self, channels=("x", "y")):
        harness = GridHarness(channels=list(channels), grid={"close_when_complete": True})
        return harness.send_messages([make_message(second, x=1, y=2) for second in (0, 10, 20, 30)])

    def test_row_closes_immediately_even_with_null(self):
        assert self.make_harness().send_messages(
            [make_message(40, x=1, y=None)]
        ).get_row_seconds() == [0, 10, 20, 30, 40]

    def test_row_waits_for_all_channels_and_earlier_rows(self):
        harness = self.make_harness().send_messages(
            [make_message(40, x=1), make_message(50, x=1, y=2)]
        )
        assert harness.get_row_seconds()[-1] == 30
        assert harness.send_messages([make_message(40, y=2)]).get_row_seconds()[-2:] == [40, 50]

    def test_row_does_not_wait_for_channel_never_sent(self):
        assert self.make_harness(("x", "y", "z")).get_row_seconds() == [0, 10, 20, 30]

    def test_row_stops_waiting_for_discontinued_channel(self):
        harness = self.make_harness().send_messages(
            [make_message(second, x=1) for second in range(40, 300, 10)]
        )
        assert harness.get_row_seconds()[-1] == 290


class TestClockTicks:
    def test_row_closes_when_grace_ends(self):
        harness = GridHarness().send_values([0]).advance_clock(1, 24)
        assert harness.get_row_seconds() == []
        assert harness.advance_clock(25).get_row_seconds() == [0]

    def test_last_backlog_rows_close_after_minimum_timeout(self):
        harness = GridHarness(step="1h").send_values([0, HOUR, 2 * HOUR]).advance_clock(7 * DAY)
        assert harness.grid.get_idle_duration_ms(
            to_epoch_ms(7 * DAY), harness.store.get_occupied_slots()
        ).tolist() == [0]
        assert harness.advance_clock(7 * DAY + 3).get_row_seconds() == [0, HOUR, 2 * HOUR]
        assert harness.grid.get_idle_duration_ms(
            to_epoch_ms(7 * DAY + 60), harness.store.get_occupied_slots()
        ).tolist() == [60_000]

    def test_rows_close_when_device_clock_is_ahead(self):
        assert GridHarness().send_values([HOUR, HOUR + 10]).advance_clock(
            0, 26
        ).get_row_seconds() == [HOUR, HOUR + 10]

    def test_first_row_after_outage_closes_without_successor(self):
        harness = (
            GridHarness()
            .send_values([0, 10])
            .advance_clock(10, 100)
            .send_values([HOUR])
            .advance_clock(HOUR + 1, HOUR + 25)
        )
        assert harness.get_row_seconds() == [0, 10, HOUR]

    def test_close_timeout_grows_when_device_clock_is_behind(self):
        harness = GridHarness(step="1m")
        for second in range(0, 1200, 10):
            harness.send_values([second]).advance_clock(
                *range(HOUR + second, HOUR + second + 10, 3)
            )
        assert harness.input_statistics.reading_counts["late"] <= 2
        assert len(harness.get_row_seconds()) >= 17

    def test_idle_tick_marks_no_slot_modified(self):
        harness, modified_slots = GridHarness().send_values([0]).advance_clock(0, 100), []
        harness.store.add_modify_listener(modified_slots.extend)
        harness.advance_clock(101)
        assert modified_slots == []

    def test_device_expires_after_idle_time(self):
        harness = GridHarness(devices={"expiry": "1h"}).send_values([0]).advance_clock(0)
        expired = [
            len(harness.grid.find_expired_slots(to_epoch_ms(s), harness.store.get_occupied_slots()))
            for s in (HOUR - 1, HOUR)
        ]
        assert expired == [0, 1]

    def test_device_expires_when_clock_is_corrected_from_future(self):
        harness = GridHarness().send_values(range(DAY, DAY + 50, 10)).advance_clock(20)
        assert not len(
            harness.grid.find_expired_slots(to_epoch_ms(80), harness.store.get_occupied_slots())
        )
        for second in range(30, 90, 10):
            harness.send_values([second]).advance_clock(second)
        assert (
            len(
                harness.grid.find_expired_slots(to_epoch_ms(80), harness.store.get_occupied_slots())
            )
            == 1
        )


class TestDeviceLimit:
    RECURRING_DEVICES = tuple(f"real{number}" for number in range(10))

    def send_single_use_ids(self, harness, steps, include_recurring):
        for step in steps:
            messages = [
                make_message(10 * step, f"once-{step}-{number}", x=1) for number in range(10_000)
            ]
            harness.send_messages(
                messages
                + [make_message(10 * step, name, x=1) for name in self.RECURRING_DEVICES]
                * include_recurring
            )
            assert len(harness.store) <= 500

    def test_single_use_ids_neither_evict_nor_exclude_recurring_devices(self):
        harness = GridHarness(devices={"max": 500})
        self.send_single_use_ids(harness, range(1), include_recurring=False)
        self.send_single_use_ids(harness, range(1, 10), include_recurring=True)
        harness.flush_rows()
        assert all(
            harness.get_row_seconds(name) == list(range(20, 100, 10))
            for name in self.RECURRING_DEVICES
        )
        assert len(harness.results.evicted_devices) == 10
        assert harness.input_statistics.reading_counts == {
            "used": 490 + 80,
            "too_many_devices": 99_520,
        }
        assert len(harness.input_statistics.rejections) == 99_520

    def test_memory_limit_lowers_capacity(self):
        harness = GridHarness(devices={"memory": "100kB"})
        harness.send_messages([make_message(0, str(number), x=1) for number in range(2000)])
        assert 50_000 < len(harness.store) * harness.store.bytes_per_device <= 100_000


def test_seven_channel_device_takes_at_most_1500_bytes():
    assert GridHarness(channels=list("abcdefg")).store.bytes_per_device <= 1500
