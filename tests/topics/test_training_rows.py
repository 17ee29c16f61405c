import numpy as np

from stream.batches.training import TrainingRows
from stream.config import Config
from stream.kafka.admin import Topics
from stream.topics.training_rows import _MAX_SAMPLED_DEVICES, TrainingRowsCodec


def test_large_fleet_rotates_through_device_groups():
    settings = {"channels": ["a"], "step": "1s", "forecast": {"lookback": 4, "horizon": 4}}
    codec = TrainingRowsCodec(Config.from_settings(settings), Topics({}, 2**19))
    fleet_size, interval_ms, groups = 4 * _MAX_SAMPLED_DEVICES, codec._sampling_interval_ms, []
    names = np.array([f"device-{index}" for index in range(fleet_size)], object)
    for time in (0, interval_ms - 1, interval_ms, 2 * interval_ms, 3 * interval_ms):
        rows = TrainingRows(
            names, np.full(fleet_size, time), np.ones((fleet_size, 1)), np.ones(fleet_size, bool)
        )
        (message,) = codec.encode_rows(rows, fleet_size)
        groups.append(set(codec.decode_value(message.value)[0].device))
    assert groups[0] == groups[1]
    assert sorted(name for group in groups[1:] for name in group) == sorted(names)
    assert max(map(len, groups)) < 1.2 * _MAX_SAMPLED_DEVICES
