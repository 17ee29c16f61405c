from stream.config import Config
from stream.consumers.batch_sizer import AdaptiveBatchSizer


def test_limits_shrink_after_slow_commits_and_recover_after_fast_ones(fleet):
    sizer = AdaptiveBatchSizer(Config.from_settings(fleet.get_settings()), bytes_per_device=50_000)
    max_limits = sizer.limits
    for _ in range(10):
        sizer._record_commit_duration(30, is_committed=False)
    assert 1 <= sizer.limits.reading_count < max_limits.reading_count / 100
    for _ in range(100):
        sizer._record_commit_duration(0.1, is_committed=True)
    assert sizer.limits == max_limits
