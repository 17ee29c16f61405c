import json

from stream.batches.group_channels import GroupChannels
from stream.config import Config
from stream.sources.messages import MessageDecoder

CONFIG = Config.from_settings(
    {
        "step": "1s",
        "input": {"time": "time", "device": "unit", "labels": ["kind", "line"]},
        "groups": {
            "fans": {"match": {"kind": "fan"}, "channels": ["rpm", "temp"]},
            "kilns": {"match": {"topic": "kiln*"}, "channels": ["temp"], "timezone": "Asia/Tokyo"},
        },
    }
)


def decode_documents(documents, topics, config=CONFIG):
    values = [json.dumps({"time": "1970-01-02 09:00", **each}).encode() for each in documents]
    return MessageDecoder(config).decode(values, [None] * len(values), [0] * len(values), topics)


def test_each_reading_goes_to_its_group_with_its_labels_and_time_zone(caplog):
    readings, statistics = decode_documents(
        [
            {"unit": 1, "kind": "fan", "line": 7, "temp": 1, "rpm": 2},
            {"unit": 1, "kind": "kiln", "temp": 3, "rpm": 4},
            {"unit": 2, "kind": "lamp", "temp": 5, "lux": 6, "note": "text"},
            {"unit": 3, "temp": 7},
            {"kind": "fan", "temp": 8},
        ],
        ["all", "kilns", "all", "all", "all"],
    )
    fans, kilns = GroupChannels(CONFIG).split_readings(readings).values()
    assert (fans.channel.tolist(), fans.value.tolist()) == ([1, 0], [1, 2])
    assert (kilns.channel.tolist(), kilns.value.tolist()) == ([0], [3])
    assert (fans.device_names, fans.device_labels) == (["1"], [{"kind": "fan", "line": "7"}])
    assert (kilns.device_names, kilns.device_labels) == (["1"], [{"kind": "kiln"}])
    assert (fans.time[0], kilns.time[0]) == (33 * 3_600_000, 24 * 3_600_000)
    assert statistics.reading_counts == {"no_group": 3, "unknown_channel": 1, "no_device": 1}
    assert [rejection.source_index for rejection in statistics.rejections] == [4]
    assert caplog.text.count("match no group") == 1


def test_batch_without_a_valid_record_has_no_readings():
    readings, statistics = MessageDecoder(CONFIG).decode([b"text"], [None], [0], ["all"])
    assert not GroupChannels(CONFIG).split_readings(readings)
    assert len(statistics.rejections) == 1


def test_label_in_tags_is_not_part_of_a_channel_name():
    settings = {"format": "influx", "device": "host", "labels": ["site"]}
    config = Config.from_settings({"input": settings, "channels": ["cpu.idle"]})
    readings, _ = MessageDecoder(config).decode([b"cpu,host=a,site=north idle=9"], [None], [10**12])
    assert (readings.value.tolist(), readings.device_labels) == ([9], [{"site": "north"}])
