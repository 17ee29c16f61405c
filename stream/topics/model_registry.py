"""The models topic: model versions, aliases that select one, and the trainer's status."""

import copy
from collections import defaultdict, deque
from typing import Any, Self

import msgspec

from stream.batches.training import LearningEvent
from stream.config import Config
from stream.kafka import CompactedTable, Message, Topics, get_topic_name

#: Applies to refits and to all other versions separately. Aliased versions are retained besides.
MAX_RETAINED_VERSIONS = 20
#: Entries whose value is a version id: the version published last, an operator's override of that,
#: and the last version that a worker was started with.
LATEST_ALIAS, PINNED_ALIAS, INITIAL_ALIAS = "latest", "pinned", "given"


class ModelRegistry(CompactedTable):
    """A view of one group's entries in the models topic.

    Besides the aliases, its entries are `version/<id>` (a model file), `about/<id>` (that model's
    description), `event` (the trainer's last decision), `progress` and `pipeline` (its identity).
    Except for the last, a named group's entries have the prefix `group/<name>/`.
    """

    def __init__(self, config: Config, topics: Topics) -> None:
        super().__init__(get_topic_name(config, "models"), topics.max_bytes)
        self._config = config
        #: By entry name.
        self._events = defaultdict[str, deque[LearningEvent]](lambda: deque(maxlen=100))

    def select_group(self, config: Config) -> Self:
        """Return the view of the group of `config`. It sees every record that this view reads."""
        view = copy.copy(self)
        view._config = config
        return view

    @property
    def prefix(self) -> str:
        return f"group/{self._config.group_name}/" if self._config.group_name else ""

    @property
    def inherits_ungrouped_entries(self) -> bool:
        """Whether the pipeline ran without `groups`, with this group's channels and step.

        The group then continues from those entries, wherever it has none of its own.
        """
        if not (self.prefix and (latest_id := self.get_value(LATEST_ALIAS))):
            return False
        description = msgspec.json.decode(self.get_value(f"about/{latest_id.decode()}") or b"{}")
        channels, step = list(self._config.channels), self._config.step
        return (description.get("channels"), description.get("step")) == (channels, step)

    @property
    def serving_version_id(self) -> str | None:
        """The pinned version if it exists, else the latest."""
        pinned_id = self.get_alias(PINNED_ALIAS)
        is_pinned = pinned_id and self._resolve_name(f"version/{pinned_id}") in self._entries
        return pinned_id if is_pinned else self.get_alias(LATEST_ALIAS)

    @property
    def warm_up_progress(self) -> float:
        """The trainer's fraction of the rows that the first version requires, from 0 to 1."""
        return float(self._get_group_value("progress") or 0)

    def get_alias(self, alias: str) -> str | None:
        """Return the version id that `alias` refers to, or None if it is unset."""
        return (self._get_group_value(alias) or b"").decode() or None

    def get_version_bytes(self, version_id: str) -> bytes | None:
        return self._get_group_value(f"version/{version_id}")

    def get_descriptions(self) -> dict[str, dict[str, Any]]:
        """Return the description of each version by id, oldest first."""
        prefixes = f"{self.prefix}about/", *["about/"] * self.inherits_ungrouped_entries
        return {
            name.rpartition("/")[2]: msgspec.json.decode(self.get_value(name) or b"{}")
            for name in self._entries
            if name.startswith(prefixes)
        }

    def pop_events(self) -> list[LearningEvent]:
        """Return the trainer's decisions that were read since the last call, oldest first."""
        return list(self._events.pop(f"{self.prefix}event", ()))

    def encode_version(
        self, description: dict[str, Any], data: bytes, source: str = "published"
    ) -> list[Message]:
        """Return messages that store a version as the latest, and delete the oldest versions.

        `source` says what made it. Refits are frequent, so they displace only each other.
        """
        version_id, description = description["id"], description | {"source": source}
        messages = [
            *self.encode_value(f"{self.prefix}version/{version_id}", data),
            *self.encode_value(
                f"{self.prefix}about/{version_id}", msgspec.json.encode(description)
            ),
            *self.encode_alias(LATEST_ALIAS, version_id),
        ]
        protected_ids = version_id, self.get_alias(PINNED_ALIAS), self.get_alias(INITIAL_ALIAS)
        old_ids = [
            old_id
            for old_id, old_description in self.get_descriptions().items()
            if old_id not in protected_ids and _is_refit(old_description) == _is_refit(description)
        ]
        for old_id in old_ids[: 1 - MAX_RETAINED_VERSIONS]:
            messages += self._encode_deletion(
                f"{self.prefix}about/{old_id}"
            ) + self._encode_deletion(f"{self.prefix}version/{old_id}")
        return messages

    def encode_alias(self, alias: str, version_id: str | None) -> list[Message]:
        """Return messages that set `alias` to `version_id`, or unset it if that is None."""
        return self.encode_value(self.prefix + alias, (version_id or "").encode())

    def encode_event(self, event: LearningEvent) -> list[Message]:
        return self.encode_value(f"{self.prefix}event", msgspec.json.encode(event))

    def encode_warm_up_progress(self, progress: float) -> list[Message]:
        return self.encode_value(f"{self.prefix}progress", b"%.2f" % progress)

    def _resolve_name(self, name: str) -> str:
        """Return the name of the entry that holds this group's value of `name`."""
        own_name = self.prefix + name
        is_inherited = own_name not in self._entries and name in self._entries
        return name if is_inherited and self.inherits_ungrouped_entries else own_name

    def _get_group_value(self, name: str) -> bytes | None:
        return self.get_value(self._resolve_name(name))

    def _on_value_read(self, name: str) -> None:
        if name.rpartition("/")[2] == "event" and (event := self.get_value(name)):
            self._events[name].append(msgspec.json.decode(event, type=LearningEvent))


def _is_refit(description: dict[str, Any]) -> bool:
    """Return whether a version has its parent's networks. Release 0.1 stored no `source`."""
    return str(description.get("source")).startswith("refitted")
