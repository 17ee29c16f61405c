from itertools import product

import numpy as np
import pytest

from stream.errors import UserError
from tests.sources.messages.harness import detect_and_decode
from tests.windowing.harness import to_epoch_ms


def make_messages(*series, offset_seconds=0):
    """Return 30 rows for each of `series`, each at its own level, with irrelevant fields."""
    random = np.random.default_rng(0)
    return [
        {"ts": to_epoch_ms(60 * row + offset_seconds * index), **fields}
        | {"x": 20 * index + random.normal(), "humidity": int(random.integers(40, 50))}
        | {"gateway": f"g{random.integers(3)}", "state": random.choice(["idle", "busy"]).item()}
        for row in range(30)
        for index, fields in enumerate(series)
    ]


def detect_devices(messages, keys=None, **settings):
    config, readings, _ = detect_and_decode(messages, keys, **settings)
    assert config.channel_names == ["x", "humidity"]
    return sorted({device for device, *_ in readings})


@pytest.mark.parametrize("offset_seconds", [0, 7])
def test_same_name_at_two_sites_is_two_devices(offset_seconds):
    series = [{"device": "p1", "works": site} for site in ("north", "south")]
    messages = make_messages(
        *series, {"device": "p2", "works": "north"}, offset_seconds=offset_seconds
    )
    assert detect_devices(messages) == ["north/p1", "north/p2", "south/p1"]


def test_several_fields_and_numbers_can_separate_series():
    ids = list(product("ns", (1, 2)))
    messages = make_messages(*({"site": site, "bay": bay, "device": "p"} for site, bay in ids))
    assert detect_devices(messages) == [f"{site}/{bay}/p" for site, bay in ids]


def test_key_and_field_are_combined():
    messages = make_messages({"device": "p"}, {"device": "p"})
    assert detect_devices(messages, [b"n", b"s"] * 30) == ["n/p", "s/p"]
    messages = make_messages({"sensor": "left"}, {"sensor": "right"})
    assert detect_devices(messages, [b"p"] * 60) == ["p/left", "p/right"]


def test_one_merged_device_in_a_fleet_is_found():
    series = [{"site": "n", "device": f"p{index}"} for index in range(50)]
    assert len(detect_devices(make_messages(*series, {"site": "s", "device": "p0"}))) == 51


def test_redeliveries_and_rare_corrections_are_not_separated():
    messages = make_messages({"device": "p", "origin": "live"})
    corrections = [message | {"x": 9, "origin": "manual"} for message in messages[:3]]
    assert detect_devices(messages * 2 + corrections) == ["p"]


def test_series_that_no_field_separates_are_refused_unless_device_is_explicit():
    messages, notes = make_messages({"device": "p"}, {"device": "p"}), []
    with pytest.raises(UserError, match="device 'p' has different values of 'x'"):
        detect_devices(messages)
    assert detect_devices(messages, device="device", notes=notes) == ["p"]
    assert "aggregated" in notes[0]


def test_explicit_device_is_preserved_and_separating_field_is_named():
    messages, notes = make_messages({"device": "p", "site": "n"}, {"device": "p", "site": "s"}), []
    assert detect_devices(messages, device="device", notes=notes) == ["p"]
    assert "'site' separates series" in notes[0]


def test_site_tag_is_part_of_the_device():
    lines = [
        f"pump,host=p,site={site} x={row},humidity=1 {to_epoch_ms(row)}".encode()
        for row in range(5)
        for site in "ns"
    ]
    assert detect_devices(lines) == ["n/p", "s/p"]


def test_scope_field_separates_similar_series_at_different_times():
    messages = [
        {
            "PublisherId": publisher,
            "DataSetWriterId": "p",
            "Timestamp": to_epoch_ms(2 * row + index),
        }
        | {"Payload": {"x": row, "humidity": 1}}
        for row in range(30)
        for index, publisher in enumerate("ns")
    ]
    assert detect_devices(messages) == ["n/p", "s/p"]


def test_key_is_combined_with_device_parts():
    messages = [
        {"values": [{"id": f"L.p.{name}", "v": n, "t": to_epoch_ms(n // 2)}]}
        for name in ("x", "humidity")
        for n in range(20)
    ]
    assert detect_devices(messages, [b"n", b"s"] * 20) == ["n/L.p", "s/L.p"]
