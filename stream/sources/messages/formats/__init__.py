"""One module for each message format.

To add a format, write a module here whose `FORMAT` is a subclass of `base.MessageFormat`, and add
the module's name to `stream.config.input.MessageFormatName`.
"""

from importlib import import_module
from typing import get_args

from stream.config.input import InputConfig, MessageFormatName
from stream.sources.messages.formats.base import MessageFormat

#: By `input.format`, in the order in which `init` tries them.
MESSAGE_FORMATS: dict[str, type[MessageFormat]] = {
    name: import_module(f"{__name__}.{name}").FORMAT for name in get_args(MessageFormatName)
}


def apply_field_presets(input_config: InputConfig) -> InputConfig:
    """Return a copy of `input_config` with its format's presets for the settings that are None."""
    presets = MESSAGE_FORMATS[input_config.format].field_presets
    return input_config.model_copy(
        update={key: value for key, value in presets.items() if getattr(input_config, key) is None}
    )
