"""The architecture and the weights of the CARD that ships in the package."""

from functools import cache
from importlib.resources import files

import numpy as np
import safetensors.numpy

from stream.batches.base import Float32Array
from stream.config.base import DAY, HOUR, MINUTE, SECOND, WEEK
from stream.models.base import Architecture
from stream.models.compiler.functional import get_weight_shapes
from stream.models.forecasters.card.features import WINDOW_ROWS

WEIGHTS_FILE = files(__package__) / "pretrained.safetensors"
#: Calendar cycles, the most important first, and the longest that a window shows, in rows.
_CYCLES_MS = (DAY, WEEK, HOUR, MINUTE, 15 * MINUTE, 5 * MINUTE, SECOND, 52 * WEEK)
_MAX_PERIOD_ROWS = 480
#: For steps at which fewer than two calendar cycles fit in a window.
_FALLBACK_PERIODS = (60, 15)


def choose_periods(step_ms: int) -> tuple[int, int]:
    """Return the two calendar periods, in rows, whose templates the network is given."""
    periods = [round(cycle_ms / step_ms) for cycle_ms in _CYCLES_MS]
    visible = [period for period in periods if 2 <= period <= _MAX_PERIOD_ROWS]
    primary, secondary, *_ = *visible, *_FALLBACK_PERIODS
    return primary, secondary


def get_pretrained_architecture(channel_count: int, step_ms: int, horizon: int) -> Architecture:
    """Return the architecture for these settings. The same weights serve any of them."""
    return Architecture(
        channels=channel_count,
        context=WINDOW_ROWS,
        horizon=horizon,
        width=32,
        heads=4,
        feed_forward=64,
        dropout=0,
        pretrained=True,
        periods=choose_periods(step_ms),
    )


@cache
def load_pretrained_weights() -> Float32Array:
    """Return the flat weight vector. It is shared, so callers must not modify it."""
    arrays = safetensors.numpy.load(WEIGHTS_FILE.read_bytes())
    names = get_weight_shapes(get_pretrained_architecture(1, HOUR, 1))
    return np.concatenate([arrays[name].ravel() for name in names])
