import pkgutil

import pytest

from stream.config.input import InputConfig
from stream.sources.messages import formats
from stream.sources.messages.format_detection import detect_message_format
from testkit.message_formats import (
    MESSAGE_ENCODERS,
    register_reading_schemas,
    serve_schema_registry,
)


def test_every_format_module_is_registered():
    module_names = {module.name for module in pkgutil.iter_modules(formats.__path__)}
    assert module_names - {"base", "confluent"} == formats.MESSAGE_FORMATS.keys()


@pytest.mark.parametrize("name", formats.MESSAGE_FORMATS)
def test_presets_are_input_settings(name):
    assert formats.MESSAGE_FORMATS[name].field_presets.keys() <= InputConfig.model_fields.keys()


@pytest.mark.parametrize("name", formats.MESSAGE_FORMATS)
def test_format_is_detected(name):
    messages = MESSAGE_ENCODERS["flat" if name == "json" else name]("line.p1", 0, {"x": 1.5})
    with serve_schema_registry() as registry:
        register_reading_schemas(registry, ["x"])
        input_config = InputConfig.model_validate({"registry": {"url": registry.url}})
        assert detect_message_format([value for value, _ in messages], input_config) == name
