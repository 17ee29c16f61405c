import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from stream.batches.readings import Rows
from stream.batches.windows import Windows
from stream.config import Config
from stream.models.dataset import Segment, WindowDataset
from stream.state.store import StateStore
from stream.windowing.ring_buffer import RingBuffer

LENGTH, STEP_MS = 8, 1000


def compute_windows(time, values, batch_size=1000):
    config = Config.from_settings({"step": "1s", "channels": ["a"]})
    store = StateStore(config)
    ring = RingBuffer(config, store, LENGTH)
    slots = np.repeat(store.admit_devices(["d"]), len(time))
    rows = Rows(
        slots,
        store.device_names[slots],
        time,
        values[:, None].copy(),
        np.zeros((len(time), 1), bool),
    )
    parts = [
        ring.append_and_get_windows(rows[start : start + batch_size])
        for start in range(0, len(rows), batch_size)
    ]
    return Windows(*map(np.concatenate, zip(*parts, strict=True)))


@given(
    st.lists(
        st.tuples(st.integers(1, 12), st.none() | st.integers(-50, 50)), min_size=1, max_size=40
    ),
    st.integers(1, 9),
)
def test_windows_contain_last_steps_and_match_training_windows(rows, batch_size):
    time = STEP_MS * np.cumsum([gap for gap, _ in rows])
    values = np.array([value for _, value in rows], float)
    windows = compute_windows(time, values, batch_size)

    by_time = dict(zip(time.tolist(), values, strict=True))
    expected = [
        [by_time.get(now + offset * STEP_MS, np.nan) for offset in range(1 - LENGTH, 1)]
        for now in time
    ]
    np.testing.assert_array_equal(windows.long[:, 0] + windows.level, expected)
    dataset = WindowDataset.from_segments([Segment(time, values[:, None])], STEP_MS)
    training_windows = dataset.extract_windows(np.arange(len(time)), LENGTH, 0)
    np.testing.assert_array_equal(training_windows, windows.long)


def test_gauge_near_1e9_keeps_precision_after_outlier_first_value():
    noise = np.random.default_rng(0).standard_normal(30)
    long = compute_windows(STEP_MS * np.arange(31), np.concatenate([[0], 1e9 + noise])).long
    np.testing.assert_allclose(long[-1, 0], noise[-LENGTH:] - noise[-1], atol=1e-5)
