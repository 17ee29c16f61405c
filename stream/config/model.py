"""The `model` section: the networks."""

from typing import Literal

from pydantic import Field

from stream.config.base import ConfigSection


class ModelConfig(ConfigSection):
    kind: Literal["auto", "card", "informer"] = "auto"
    """The forecasting network. `auto` selects Informer for long contexts."""
    context: int = Field(96, ge=4, le=65_536)
    """The context length in rows, of Informer or of a CARD that is not pretrained. The pretrained
    CARD reads this many or `forecast.lookback`, whichever is more, up to 512."""
    pretrained: bool = True
    """Start from the pretrained CARD. If false, CARD has the paper's architecture and is trained
    from scratch, as it is with `width`, `blend: 1`, or `kind: card` and a context over 720."""
    width: int | None = Field(None, ge=8, le=512, multiple_of=8)
    """Features per token. If absent, it depends on the amount of training data."""
    blend: Literal[1, 2] = 2
    """CARD's token blend size. 1 concatenates heads as standard attention does."""
    compile: bool = True
    """Compile networks for this CPU, which requires a C++ compiler, or as CUDA graphs on a GPU."""
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """The device on which networks run. `auto` selects a GPU if there is one."""
