import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from stream.batches.readings import Readings
from tests.windowing.harness import START_MS, GridHarness

CHANNELS = {
    "x": {"sentinels": [-1]},
    "total": {"kind": "counter"},
    "angle": {"kind": "circular"},
    "set": {"hold": True},
    "peak": {"aggregate": "max"},
}
STEP_MS = 10_000
seeds = st.integers(0, 2**32)


def make_random_readings(rng, times):
    """Return expected reading per time and message, on a rng channel of three devices."""
    count = len(times)
    values = rng.choice([-1, np.nan, *rng.uniform(0, 90, 30)], count)
    device, channel = rng.integers(3, size=count), rng.integers(len(CHANNELS), size=count)
    return Readings(device, times, channel, values, np.arange(count), ["a", "b", "c"])


def make_disordered_readings(rng):
    times = START_MS + np.cumsum(rng.integers(0, 2500, 400))
    jitter_scales = rng.choice([0, 1, 30, 10**4, 10**7], 400, p=[0.7, 0.1, 0.1, 0.05, 0.05])
    return make_random_readings(rng, times + jitter_scales * rng.integers(-STEP_MS, STEP_MS, 400))


def assert_same_rows(expected, actual, devices="abc"):
    for device in devices:
        first, second = expected.get_rows(device), actual.get_rows(device)
        np.testing.assert_array_equal(first.time, second.time)
        np.testing.assert_allclose(first.values, second.values, rtol=1e-12, atol=1e-9)
        np.testing.assert_array_equal(first.faulty, second.faulty)


@given(seeds, st.integers(1, 5), st.sampled_from([0, 5000]))
def test_rows_are_independent_of_arrival_order_within_grace(seed, grace_steps, phase_ms):
    rng = np.random.default_rng(seed)
    steps = np.cumsum(rng.choice([0, 1, 4, 500], 900, p=[0.9, 0.09, 0.005, 0.005]))
    times = np.unique(START_MS + phase_ms + steps * STEP_MS + rng.integers(-900, 900, 900))
    readings = make_random_readings(rng, times)
    arrival = np.argsort(
        times + rng.integers(0, (grace_steps - (phase_ms > 0)) * STEP_MS + 1, len(times))
    )
    ordered, shuffled = (
        GridHarness(channels=CHANNELS, grid={"grace": f"{10 * grace_steps}s"})
        .add_readings(batch)
        .flush_rows()
        for batch in (readings, readings[arrival])
    )
    assert_same_rows(ordered, shuffled)
    assert ordered.input_statistics == shuffled.input_statistics
    assert not shuffled.input_statistics.rejections


@given(seeds, st.booleans(), st.lists(st.integers(0, 400), max_size=5))
def test_rows_are_independent_of_batching_restarts_and_other_devices(
    seed, close_when_complete, split_indices
):
    readings = make_disordered_readings(np.random.default_rng(seed))
    unsplit, split, isolated = (
        GridHarness(channels=CHANNELS, grid={"close_when_complete": close_when_complete})
        for _ in range(3)
    )
    for indices in np.split(np.arange(400), sorted(split_indices)):
        split.add_readings(readings[indices]).restart_from_records()
    assert_same_rows(unsplit.add_readings(readings).flush_rows(), split.flush_rows())
    assert_same_rows(
        unsplit, isolated.add_readings(readings[readings.device_index == 0]).flush_rows(), "a"
    )
    assert unsplit.input_statistics.reading_counts == split.input_statistics.reading_counts


@settings(max_examples=100)
@given(seeds, st.booleans(), st.integers(0, 3))
def test_every_reading_is_counted_once_and_rows_are_ordered(seed, close_when_complete, grace_steps):
    rng = np.random.default_rng(seed)
    readings = make_disordered_readings(rng)
    grid = {"close_when_complete": close_when_complete, "grace": f"{10 * grace_steps}s"}
    harness = GridHarness(channels=CHANNELS, grid=grid)
    for batch in range(8):
        harness.add_readings(readings[50 * batch : 50 * batch + 50]).advance_clock(
            60 * batch, 60 * batch + 30
        )
    assert harness.flush_rows().input_statistics.reading_counts.total() == len(readings)
    for device in "abc":
        gaps = np.diff(harness.get_rows(device).time)
        assert (gaps > 0).all()
        assert not (gaps % STEP_MS).any()
