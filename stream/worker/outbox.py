"""Collects the messages of one transaction."""

import logging
from collections.abc import Iterable, Sequence
from typing import Any

from stream.batches.readings import Rejection
from stream.batches.results import PipelineResults
from stream.batches.training import TrainingRows
from stream.clock import IntervalTimer
from stream.config import Config
from stream.config.base import MINUTE
from stream.consumers.record_batch import SourceRecord
from stream.kafka import Message, Topics, get_topic_name, hash_key
from stream.outputs import OutputEncoder
from stream.topics.training_rows import TrainingRowsCodec

_logger = logging.getLogger(__name__)

#: Each dead-letter reason is logged at most once in this interval.
_REJECTION_LOG_INTERVAL_MS = 10 * MINUTE


class Outbox:
    """Encodes pipeline results as messages, and holds both until they are committed."""

    def __init__(self, config: Config, topics: Topics) -> None:
        self._config, self._topics = config, topics
        groups = config.resolve_groups().items()
        self._encoders = {name: OutputEncoder(group, topics.max_bytes) for name, group in groups}
        self._rows_codecs = {name: TrainingRowsCodec(group, topics) for name, group in groups}
        self.messages: list[Message] = []
        #: The groups and results that `messages` encode. They are observed after the commit.
        self.results: list[tuple[str | None, PipelineResults]] = []
        self._log_timers: dict[str, IntervalTimer] = {}

    def add_results(
        self, group: str | None, results: PipelineResults, source_records: Any = ()
    ) -> None:
        """Add the outputs of `results`, whose rejections index `source_records`."""
        self.results.append((group, results))
        encoder = self._encoders[group]
        for batch in results.scored_batches:
            self._add_keyed_messages("scores", *encoder.encode_scores(batch))
            self._add_keyed_messages("forecasts", *encoder.encode_forecasts(batch))
        self._add_keyed_messages("alerts", *encoder.encode_alerts(results.alerts))
        self.add_dead_letters(
            (
                rejection,
                source_records[rejection.source_index] if rejection.source_index >= 0 else None,
            )
            for rejection in results.input_statistics.rejections
        )

    def add_dead_letters(self, rejected: Iterable[tuple[Rejection, SourceRecord | None]]) -> None:
        # Dead letters are the same in every group.
        encoder = next(iter(self._encoders.values()))
        for rejection, record in rejected:
            self._log_rejection(rejection)
            source = {name: getattr(record, name) for name in SourceRecord._fields if record}
            key, value = encoder.encode_dead_letter(rejection, **source)
            self._add_keyed_messages("dead-letter", [key], [value])

    def add_training_rows(
        self, group: str | None, results: PipelineResults, fleet_size: int
    ) -> None:
        if batches := [batch.to_training_rows() for batch in results.scored_batches]:
            self.messages += self._rows_codecs[group].encode_rows(
                TrainingRows.concatenate(batches), fleet_size
            )

    def add_drift_notification(self, group: str | None) -> None:
        self.messages.append(self._rows_codecs[group].encode_drift_notification())

    def pop_contents(self) -> tuple[list[Message], list[tuple[str | None, PipelineResults]]]:
        """Return the messages and the results that they encode, and empty the outbox."""
        contents, self.messages, self.results = (self.messages, self.results), [], []
        return contents

    def _add_keyed_messages(
        self, kind: str, keys: Sequence[bytes | None], values: Sequence[bytes]
    ) -> None:
        topic = get_topic_name(self._config, kind)
        partition_count = self._topics.partitions[topic]
        self.messages += [
            Message(topic, hash_key(key or b"") % partition_count, key, value)
            for key, value in zip(keys, values, strict=True)
        ]

    def _log_rejection(self, rejection: Rejection) -> None:
        """Log with a rate limit. A wrong config can reject all input, which must be visible."""
        if rejection.reason not in self._log_timers or self._log_timers[rejection.reason].is_due():
            self._log_timers[rejection.reason] = IntervalTimer(_REJECTION_LOG_INTERVAL_MS)
            _logger.warning(
                "Sending input to %s with reason %s: %.300r",
                get_topic_name(self._config, "dead-letter"), rejection.reason, rejection.detail,
            )  # fmt: skip
