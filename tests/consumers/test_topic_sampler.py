import pytest

from stream.consumers.topic_sampler import sample_topic
from stream.errors import UserError

pytestmark = pytest.mark.service


def test_sample_has_newest_messages_of_every_partition(broker):
    config = broker.make_config()
    broker.create_topic(config.input.topics[0], 2)
    messages = [(f"k{index % 2}", str(index), index % 2) for index in range(100)]
    broker.send_messages(config.input.topics[0], messages)
    values, keys, timestamps = sample_topic(config, 20)
    assert sorted(map(int, values)) == list(range(80, 100))
    assert set(keys) == {b"k0", b"k1"}
    assert timestamps == sorted(timestamps)


def test_error_names_missing_or_empty_topic(broker):
    config = broker.make_config()
    with pytest.raises(UserError, match=f"Topic {config.input.topics[0]} does not exist"):
        sample_topic(config, 10)
    broker.create_topic(config.input.topics[0])
    with pytest.raises(UserError, match="no messages yet"):
        sample_topic(config, 10)


@pytest.mark.parametrize("codec", ["gzip", "snappy", "lz4", "zstd"])
def test_every_compression_codec_is_supported(broker, codec):
    config, value = broker.make_config(), b"reading " * 50
    broker.create_topic(config.input.topics[0])
    broker.send_messages(config.input.topics[0], [("k", value)] * 20, compression_type=codec)
    assert sample_topic(config, 100)[0] == [value] * 20
