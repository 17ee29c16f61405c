"""Which networks a config selects, and their context lengths and architectures."""

from stream.config import Config
from stream.models.base import Architecture
from stream.models.forecasters.card.pretrained import get_pretrained_architecture
from stream.models.forecasters.networks import DEFAULT_NETWORK, LONG_CONTEXT_NETWORK, NETWORKS

#: The longest context for which `model.kind: auto` selects CARD. From `benchmarks.informer_speed`.
MAX_AUTO_CARD_CONTEXT = 720
#: The maximum context of the scoring network when another network forecasts.
_MAX_SCORING_CONTEXT = 96


def get_forecasting_network(config: Config) -> str:
    """Return the kind of the network that forecasts from a full `model.context` window."""
    if config.model.kind != "auto":
        return config.model.kind
    return LONG_CONTEXT_NETWORK if config.model.context > MAX_AUTO_CARD_CONTEXT else DEFAULT_NETWORK


def uses_long_context_network(config: Config) -> bool:
    return get_forecasting_network(config) != DEFAULT_NETWORK


def get_default_network_context(config: Config) -> int:
    """Return the context length of the scoring network, in rows."""
    context = config.model.context
    return min(context, _MAX_SCORING_CONTEXT) if uses_long_context_network(config) else context


def get_max_lookback(config: Config) -> int:
    """Return the largest number of past rows that any forecaster reads."""
    return max(config.model.context, config.forecast.lookback)


def uses_pretrained_network(config: Config) -> bool:
    """Return whether `config` selects the pretrained CARD rather than the paper's architecture."""
    model = config.model
    is_customised = model.blend != 2 or get_default_network_context(config) > MAX_AUTO_CARD_CONTEXT
    is_resized = model.width is not None and not uses_long_context_network(config)
    return model.pretrained and not is_customised and not is_resized


def choose_architecture(config: Config, kind: str, row_count: int) -> Architecture:
    """Return the architecture of a network of `kind` that will train on `row_count` rows."""
    if kind == DEFAULT_NETWORK and uses_pretrained_network(config):
        return get_pretrained_architecture(
            len(config.channels), config.step_ms, config.forecast.horizon
        )
    return NETWORKS[kind].choose_architecture(
        len(config.channels),
        get_default_network_context(config) if kind == DEFAULT_NETWORK else config.model.context,
        config.forecast.horizon,
        width=config.model.width,
        blend=config.model.blend,
        row_count=row_count,
    )
