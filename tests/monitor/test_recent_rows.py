import numpy as np

from stream.monitor.recent_rows import RecentRowCache
from testkit.batches import make_config, make_scored_batch


def test_backfill_adds_earlier_rows_but_no_uncommitted_ones():
    cache, batch = RecentRowCache(make_config(), 1, 2**20), make_scored_batch(np.ones((1, 1, 2)))
    device, times = batch.rows.device[0], batch.rows.time[0] + 60_000 * np.arange(-2, 3)
    cache.track_device(device)
    cache.observe_batch(batch)
    cache.backfill_rows(lambda _: (times, np.ones((len(times), 2))))
    assert cache.get_rows(device).time.tolist() == times[:3].tolist()
