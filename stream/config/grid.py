"""The `grid` section: when rows close."""

from stream.config.base import ConfigSection, Duration

DEFAULT_GRACE_STEPS, MAX_GRACE_STEPS = 2, 1000


class GridConfig(ConfigSection):
    grace: Duration | None = None
    """The maximum lag of a usable reading behind its device's newest. It is rounded up to whole
    steps, 1,000 at most, and a row stays open for that long. If absent, two steps."""
    close_when_complete: bool = False
    """Close a row as soon as it has every channel and is next in order. For inputs with one
    reading per channel and step: a second one would be late."""
