import pytest

from stream.errors import UserError
from tests.windowing.harness import GridHarness, make_config, make_message


def transform_values(values, **settings):
    harness = GridHarness(channels={"x": settings})
    return (
        harness.send_values([10 * row for row in range(len(values))], values)
        .flush_rows()
        .get_channel_values()
    )


@pytest.mark.parametrize(
    ("aggregate", "expected"), [("mean", 4), ("min", 1), ("max", 9), ("sum", 12), ("last", 2)]
)
def test_readings_of_one_step_are_aggregated(aggregate, expected):
    harness = (
        GridHarness(channels={"x": {"aggregate": aggregate}})
        .send_values([1, 3, 2], [1, 2, 9])
        .flush_rows()
    )
    assert harness.get_channel_values() == [expected]


def test_booleans_average_to_fraction_true():
    messages = [
        make_message(0, x=True),
        make_message(1, x=False),
        make_message(10, x="ON"),
        make_message(20, x="false"),
    ]
    assert GridHarness().send_messages(messages).flush_rows().get_channel_values() == [0.5, 1, 0]


@pytest.mark.parametrize("settings", [{"range": [-40, 60]}, {"sentinels": [85, -127]}])
def test_out_of_range_and_sentinel_readings_are_sensor_faults(settings):
    harness = (
        GridHarness(channels={"x": settings})
        .send_values([0, 10, 20, 30], [4.1, 85, 4.2, -127])
        .flush_rows()
    )
    assert harness.get_channel_values() == [4.1, None, 4.2, None]
    assert harness.get_rows().faulty[:, 0].tolist() == [False, True, False, True]
    assert harness.input_statistics.reading_counts == {"used": 2, "sensor_fault": 2}


def test_sensor_fault_keeps_valid_readings_of_its_step():
    harness = (
        GridHarness(channels={"x": {"sentinels": [85]}})
        .send_values([0, 1, 2], [4, 85, 6])
        .flush_rows()
    )
    assert (harness.get_channel_values(), harness.get_rows().faulty.any()) == ([5], False)


def test_overflow_markers_and_float32_sentinels_are_faults():
    assert transform_values([1, 3.4e38, -999.9000244140625], sentinels=[-999.9]) == [1, None, None]


@pytest.mark.parametrize(
    ("values", "rates"),
    [
        ([39_999, 40_000, 0, 40_002, 40_003], [None, 0.1, None, 0.1, 0.1]),
        ([39_999, 40_000, 0, 0, 40_003], [None, 0.1, None, None, 0.1]),
        ([40_000, 0, 2, 4], [None, None, 0.2, 0.2]),
        ([40_000, 0, 0, 0, 0, 1], [None, None, None, None, 0, 0.1]),
        (
            [123_456_789, 123_456_790, 2**52, 2**52 + 1],
            [None, 0.1, pytest.approx(4.5e14, 0.01), 0.1],
        ),
    ],
    ids=["glitch", "longer glitch", "reset", "reset and idle", "precision"],
)
def test_counter_is_converted_to_rate(values, rates):
    assert transform_values(values, kind="counter") == rates


def test_counter_rate_spans_gaps_and_uses_reading_timestamps():
    harness = GridHarness(channels={"x": {"kind": "counter"}}).send_values(
        [0, 8, 12, 500], [0, 16, 24, 1000]
    )
    assert harness.flush_rows().get_channel_values() == [None, 2, 2]


def test_held_channel_is_forward_filled_and_gauge_is_masked():
    messages = [make_message(second, x=20) for second in range(0, 60, 10)]
    messages[1], messages[4] = make_message(10, x=20, set=5, slow=1), make_message(40, x=20, set=7)
    harness = (
        GridHarness(channels={"set": {"hold": True}, "slow": {}})
        .send_messages(messages)
        .flush_rows()
    )
    assert harness.get_channel_values(1) == [None, 5, 5, 5, 7, 7]
    assert harness.get_channel_values(2) == [None, 1, None, None, None, None]


def test_late_held_value_applies_unless_superseded():
    harness = (
        GridHarness(channels={"set": {"hold": True}})
        .send_values([0])
        .send_values([-86_400], [5], channel=1)
    )
    harness.send_values([10, 20, 30, 40]).send_values([-90_000], [4], channel=1).flush_rows()
    assert harness.get_channel_values(1) == [5] * 5
    assert harness.input_statistics.reading_counts == {"used": 6, "late": 1}


def test_sensor_fault_ends_forward_fill():
    harness = GridHarness(channels={"set": {"hold": True, "sentinels": [-1]}})
    harness.send_messages(
        [make_message(0, x=1, set=5), make_message(10, x=1, set=-1), make_message(20, x=1)]
    )
    assert harness.flush_rows().get_channel_values(1) == [5, None, None]


def test_circular_channel_is_unwrapped_and_averaged_across_zero():
    assert transform_values([359, 1, 3, 358], kind="circular") == [359, 361, 363, 358]
    harness = GridHarness(channels={"x": {"kind": "circular", "period": 24}})
    assert harness.send_values([0, 10, 11], [22, 23, 1]).flush_rows().get_channel_values() == [
        22,
        24,
    ]


def test_sum_aggregate_of_counter_is_rejected():
    with pytest.raises(UserError, match="aggregate: sum requires kind: gauge"):
        make_config(channels={"x": {"kind": "counter", "aggregate": "sum"}})
