from collections import namedtuple

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from kafka import TopicPartition

from stream.batches.readings import Readings, Rejection
from stream.consumers.partition_merger import _REORDER_DELAY_MS, BatchLimits, PartitionMerger
from stream.consumers.record_batch import RecordBatch

FakeRecord = namedtuple("FakeRecord", "topic partition offset timestamp key serialized_value_size")
MergedReading = namedtuple("MergedReading", "device time partition offset")
NOW_MS, LIMITS = 10**9, BatchLimits(700, 1000)
DEVICE_NAMES = [f"d{index}" for index in range(500)]


def add_messages(merger, partition, messages, start_offset=0, rejections=(), byte_count=10):
    """Queue `messages`, which are tuples of device index, event time and send time."""
    device_index, times, send_times = np.array(messages).T
    readings = Readings.from_table(DEVICE_NAMES, device_index, times, times[:, None] * 1.0)
    records = [
        FakeRecord("in", partition, offset, send_time, b"k", byte_count)
        for offset, send_time in enumerate(send_times, start_offset)
    ]
    merger.add_batch(RecordBatch(readings, np.fromiter(records, object)), rejections)


def make_merger(partition_count):
    return PartitionMerger([TopicPartition("in", index) for index in range(partition_count)])


def merge_partitions(partitions, fetch_size=300):
    """Return the merged readings. Each fetch is from the first partition that has capacity."""
    merger, merged = make_merger(len(partitions)), []
    positions, lengths = np.zeros(len(partitions), int), list(map(len, partitions))
    while len(merged) < sum(lengths):
        for index in np.flatnonzero((positions < lengths) & ~merger.get_full_mask())[:1]:
            start = positions[index]
            add_messages(merger, index, partitions[index][start : start + fetch_size], start)
            positions[index] += fetch_size
        if released := merger.release_batch(positions < lengths, NOW_MS, LIMITS):
            readings, records = released[0].readings, released[0].records
            merged += [
                MergedReading(readings.device_names[device], time, record.partition, record.offset)
                for device, time, record in zip(
                    readings.device_index,
                    readings.time,
                    records[readings.source_index],
                    strict=True,
                )
            ]
    return merged


def group_times_by_device(merged):
    times = {}
    for reading in merged:
        times.setdefault(reading.device, []).append(reading.time)
    return times


ROWS = [(device, step) for step in range(1500) for device in range(5)]
#: Each returns the partition and the send time of a row.
PARTITIONERS = {
    "round robin": lambda index, step: (index % 3, index // 200),
    "bursts": lambda index, step: (index // 900 % 3, index // 50),
    "sequential partitions": lambda index, step: (step % 2, step % 2 * 10**6 + index),
}


@pytest.mark.parametrize("partitioner", PARTITIONERS)
@pytest.mark.parametrize("rows", [ROWS, sorted(ROWS)], ids=["by time", "by device"])
def test_device_on_several_partitions_is_released_in_order(partitioner, rows):
    partitions = [[], [], []]
    for index, (device, step) in enumerate(rows):
        partition, send_time = PARTITIONERS[partitioner](index, step)
        partitions[partition].append((device, step, send_time))
    for times in group_times_by_device(merge_partitions(partitions)).values():
        assert times == list(range(1500))


MESSAGES = st.tuples(st.integers(0, 3), st.integers(0, 20), st.integers(0, 20))


@given(st.lists(st.lists(MESSAGES, max_size=40), min_size=1, max_size=4), st.integers(1, 50))
def test_every_message_is_released_once_in_partition_order(partitions, fetch_size):
    merged = merge_partitions(partitions, fetch_size)
    for index, messages in enumerate(partitions):
        assert [reading for reading in merged if reading.partition == index] == [
            MergedReading(f"d{device}", time, index, offset)
            for offset, (device, time, _) in enumerate(messages)
        ]


def test_outlier_time_does_not_reorder_other_readings():
    partitions = [[(0, step, step) for step in range(start, 4000, 2)] for start in (0, 1)]
    partitions[0].insert(50, (0, 10**12, 100))
    partitions[1].insert(900, (0, -(10**12), 1800))
    all_times = group_times_by_device(merge_partitions(partitions))["d0"]
    times = [time for time in all_times if abs(time) < 10**12]
    assert np.abs(np.array(times) - np.arange(4000)).max() <= 2


def test_reorder_delay_applies_only_if_devices_span_partitions():
    merger, has_unfetched = make_merger(2), np.zeros(2, bool)
    add_messages(merger, 0, [(0, 1, NOW_MS)])
    add_messages(merger, 1, [(1, 1, NOW_MS)])
    assert len(merger.release_batch(has_unfetched, NOW_MS, LIMITS)[0].records) == 2
    add_messages(merger, 0, [(0, 3, NOW_MS)], 1)
    add_messages(merger, 1, [(0, 2, NOW_MS)], 1)
    assert merger.release_batch(has_unfetched, NOW_MS, LIMITS) is None
    assert merger.get_head_offsets() == {("in", 0): 1, ("in", 1): 1}
    batch, _ = merger.release_batch(has_unfetched, NOW_MS + _REORDER_DELAY_MS, LIMITS)
    assert batch.readings.time.tolist() == [2, 3]


def test_batch_respects_limits_and_includes_its_own_rejections():
    merger = make_merger(1)
    messages = [(device, 0, 0) for device in range(6)]
    add_messages(merger, 0, messages, rejections=[Rejection(5, "bad")])
    (first, first_rejections), (second, (rejection,)) = (
        merger.release_batch(np.zeros(1, bool), NOW_MS, BatchLimits(100, 4)) for _ in range(2)
    )
    assert (len(first.records), first_rejections) == (4, [])
    assert second.records[rejection.source_index].offset == 5


def test_large_messages_reach_byte_capacity():
    merger = make_merger(2)
    add_messages(merger, 0, [(0, time, 0) for time in range(40)], byte_count=900_000)
    assert merger.get_full_mask().tolist() == [True, False]
    assert merger.release_batch(np.array([True, False]), NOW_MS, LIMITS)
