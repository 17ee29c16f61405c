"""A config under construction, with a comment for each setting that `init` chooses."""

from collections import defaultdict
from functools import reduce
from typing import Any

from stream.autoconfig.yaml_writer import YamlComments
from stream.config import Config
from stream.config.loader import nest_value


class CommentedConfig:
    def __init__(self, config: Config) -> None:
        self.config = config
        self.comments: YamlComments = defaultdict(list)

    def add_comments(self, path: tuple[str, ...], *paragraphs: str) -> None:
        """Add `paragraphs` above the setting at `path`, or to the header if `path` is empty."""
        self.comments[path] += paragraphs

    def set_default(self, key: str | tuple[str, ...], value: Any, comment: str = "") -> None:
        """Set `key`, a dotted key or a path, and add `comment`, unless it is already set."""
        path = tuple(key.split(".")) if isinstance(key, str) else key
        settings = self.config.get_explicit_settings()
        if path[-1] not in reduce(lambda section, name: section.get(name, {}), path[:-1], settings):
            self.config = self.config.with_overrides(nest_value(path, value))
            self.comments[path] += [comment] if comment else []
