from stream.batches.readings import InputStatistics, Rejection
from tests.monitor.test_prometheus import MonitorHarness


def reject_messages(harness, reason, devices):
    rejections = [Rejection(0, reason, "", device) for device in devices]
    harness.monitor.record_input_statistics(InputStatistics(rejections=rejections))


def test_repeatedly_rejected_device_is_exported_until_rejections_stop():
    harness = MonitorHarness()
    reject_messages(harness, "bad_time", ["a", "a", "a", "b", None, None, None])
    reject_messages(harness, "late", ["c"] * 3)
    assert harness.scrape_metric("device_rejections", "device") == {"a": 3}
    assert harness.scrape_metric("device_rejections", "reason") == {"bad_time": 3}
    harness.now += 86_400_000
    reject_messages(harness, "bad_time", ["a"])
    assert harness.scrape_metric("device_rejections", "device") == {}


def test_single_use_ids_do_not_displace_a_rejected_device():
    harness = MonitorHarness()
    reject_messages(harness, "too_many_devices", [*map(str, range(60_000)), *["real"] * 3])
    assert harness.scrape_metric("device_rejections", "device") == {"real": 3}


def test_series_count_is_limited():
    harness = MonitorHarness()
    reject_messages(harness, "too_many_devices", [*map(str, range(300))] * 3)
    assert len(harness.scrape_metric("device_rejections", "device")) == 250
