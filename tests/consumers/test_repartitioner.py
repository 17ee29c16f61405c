import numpy as np

from stream.config import Config
from stream.consumers.record_batch import RecordBatch, SourceRecord
from stream.consumers.repartitioner import Repartitioner
from stream.kafka.admin import Topics, get_shard


def test_routed_readings_fit_messages_and_map_channels_by_name(fleet):
    config = Config.from_settings(fleet.get_settings())
    topics, readings = Topics({f"{config.name}.routed": 2}, 2**15), fleet.generate_readings(0, 200)
    records = (
        SourceRecord("in", 0, offset, 0, None, b"x" * (10 if offset else 10**6))
        for offset in range(1200)
    )
    batch = RecordBatch(readings, np.fromiter(records, object))
    local, messages = Repartitioner(config, topics).route_batch(batch, [])
    assert not len(local.readings)
    assert max(len(message.value) for message in messages) <= 2**15
    receiver = Repartitioner(config.with_overrides({"channels": ["extra", "flow"]}), topics)
    received = []
    for message in messages:
        batch, _ = receiver.decode_value(message.value)
        assert {get_shard(name, 2) for name in batch.readings.device_names} == {message.partition}
        assert set(batch.readings.channel) == {1}
        offsets = [record.offset for record in batch.records[batch.readings.source_index]]
        received += zip(offsets, batch.readings.value, strict=True)
    expected_values = fleet.generate_frame(0, 200)["flow"].to_list()
    assert [value for _, value in sorted(received)] == expected_values
