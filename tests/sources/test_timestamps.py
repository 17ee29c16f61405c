import json
from datetime import datetime
from zoneinfo import ZoneInfo

import numpy as np
import pytest

from stream.sources.timestamps import INVALID_TIME, convert_local_times, parse_times
from tests.windowing.harness import (
    START_MS,
    GridHarness,
    decode_messages,
    list_rejections,
    make_config,
)

TIMEZONE = "Europe/Berlin"
#: Three hours before daylight saving time starts and ends in 2026.
DST_START_MS, DST_END_MS = 1_774_735_200_000, 1_792_879_200_000


@pytest.mark.parametrize(
    "raw_time",
    [
        1767225600.123, 1767225600123, 1767225600123000, 1767225600123000000, "1767225600123",
        "1767225600.123", "1.767225600123e9", "1767225600123000000", "2026-01-01T00:00:00.123Z",
        "2026-01-01T00:00:00.123000001Z", "2026-01-01T01:00:00.123+01:00",
        "2025-12-31T19:00:00,123-0500", "2026-01-01 00:00:00.123 UTC", "20260101T000000.123Z",
        "2026-01-01t00:00:00.123z", "2026-01-01 01:00:00.123", "2026/01/01 01:00:00.123",
    ],
)  # fmt: skip
def test_time_formats_parse_equally_in_uniform_and_mixed_batches(raw_time):
    assert parse_times([raw_time], TIMEZONE)[0].tolist() == [START_MS + 123]
    assert parse_times([raw_time, None, 5], TIMEZONE)[0].tolist() == [
        START_MS + 123,
        INVALID_TIME,
        5000,
    ]


@pytest.mark.parametrize(
    "raw_time",
    [True, [], {}, "", "soon",
     "01/02/2026", "2026-13-01", "9999-01-01", "nan", 1e300, 10**400],
    ids=lambda raw_time: repr(raw_time)[:12],
)  # fmt: skip
def test_invalid_time_is_rejected(raw_time):
    _, statistics = decode_messages(
        make_config(), [json.dumps({"device": "a", "time": raw_time, "x": 1}).encode()]
    )
    assert list_rejections(statistics) == [(0, "bad_time")]


def test_explicit_unit_and_format_are_used():
    assert parse_times([60_000, "5"], "UTC", unit="ms")[0].tolist() == [60_000, 5]
    times, _ = parse_times(["02.01.2026 00:00", START_MS], "UTC", time_format="%d.%m.%Y %H:%M")
    assert times.tolist() == [START_MS + 86_400_000, START_MS]


def make_transition_times(start, minutes):
    utc_times = np.arange(start, start + 8 * 3_600_000, minutes * 60_000)
    local_datetimes = [
        datetime.fromtimestamp(t / 1000, ZoneInfo(TIMEZONE)).replace(tzinfo=None) for t in utc_times
    ]
    return utc_times, local_datetimes


@pytest.mark.parametrize("start", [DST_START_MS, DST_END_MS])
@pytest.mark.parametrize("minutes", [1, 7, 15, 30, 60])
class TestDaylightSavingTransition:
    def test_file_has_no_lost_or_duplicate_hour(self, start, minutes):
        utc_times, local_datetimes = make_transition_times(start, minutes)
        local_times = np.array(local_datetimes, "datetime64[ms]").astype(np.int64).repeat(2)
        converted = convert_local_times(local_times, TIMEZONE, np.arange(len(local_times)) % 2)
        np.testing.assert_array_equal(converted, utc_times.repeat(2))

    @pytest.mark.parametrize("is_live", [False, True], ids=["replayed", "live"])
    def test_stream_has_no_lost_or_duplicate_hour_across_restarts(self, start, minutes, is_live):
        utc_times, local_datetimes = make_transition_times(start, minutes)
        harness = GridHarness(step=f"{minutes}m", timezone=TIMEZONE, channels=["x", "y"])
        for rows in np.array_split(np.arange(len(local_datetimes)), 8):
            messages = [
                json.dumps(
                    {"device": "a", "time": str(local_datetimes[row]), channel: int(row)}
                ).encode()
                for row in rows
                for channel in "xy"
            ]
            timestamps = utc_times[rows].repeat(2).tolist() if is_live else None
            harness.send_messages(messages, timestamps=timestamps).restart_from_records()
        np.testing.assert_array_equal(harness.flush_rows().get_rows().time, utc_times)
        assert (
            harness.get_channel_values(0)
            == harness.get_channel_values(1)
            == list(range(len(local_datetimes)))
        )
