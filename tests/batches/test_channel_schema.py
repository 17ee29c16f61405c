from stream.batches.channel_schema import ChannelSchema
from stream.config import Config


def test_only_circular_channels_have_a_period():
    channels = {"temp": {"period": 7}, "hour": {"kind": "circular", "period": 24}}
    schema = ChannelSchema.from_config(Config.from_settings({"channels": channels}))
    assert (schema.names, schema.periods.tolist()) == (("temp", "hour"), [0, 24])
    assert (schema.is_circular.tolist(), schema.circular_periods) == ([False, True], {1: 24})
