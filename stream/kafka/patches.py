"""Every workaround for kafka-python, and every use of its private API.

tests/kafka/ covers each one. Its `test_library_*` tests assert the library's own behaviour, so they
fail once a workaround is unnecessary.
"""

import gzip
import logging
import re
import threading
from collections.abc import Callable, Iterator, Sequence
from compression import zstd
from concurrent.futures import Future
from contextlib import ExitStack, closing, suppress
from functools import partial
from typing import Any

from kafka import KafkaConsumer, KafkaProducer, TopicPartition, errors
from kafka.consumer.fetcher import Fetcher
from kafka.net.compat import KafkaNetClient
from kafka.record import default_records

from stream.kafka.decompression import open_decompressor, read_records
from stream.kafka.messages import Message

#: zstd's `ZSTD_c_literalCompressionMode`, which Python does not name.
_LITERAL_COMPRESSION_MODE = 1002
#: Decimal digits have few repeats but respond well to entropy coding. With almost no match search,
#: zstd compresses forecasts better than lz4 does, in a fraction of the time.
_FAST_ZSTD_OPTIONS = {
    zstd.CompressionParameter.strategy: zstd.Strategy.fast,
    zstd.CompressionParameter.hash_log: 6,
    zstd.CompressionParameter.min_match: 7,
    zstd.CompressionParameter.target_length: 4096,
    _LITERAL_COMPRESSION_MODE: 1,
}
#: A poll returns once it has this many decompressed bytes, which it checks after each chunk.
_MAX_POLL_BYTES, _POLL_CHUNK_RECORD_COUNT = 2**25, 32
_UNKNOWN_CAUSE = "no response"
_library_logger = logging.getLogger("kafka")


class _ConnectionErrorLogHandler(logging.Handler):
    """Captures connection errors: the library raises a timeout and only logs the cause."""

    last_cause = _UNKNOWN_CAUSE
    #: Bootstrap connections that a broker closed after version negotiation. With SASL this means a
    #: failed login: the library loses the error if it arrives together with the end of the stream.
    dropped_connection_count = 0

    def emit(self, record: logging.LogRecord) -> None:
        match = re.search("Connection (?:failed|lost): (.+)", record.getMessage())
        # The deadline interrupts the last attempt, so its timeout would hide the real cause.
        if match and not re.search("Timed?[Oo]ut", match[1]):
            self.last_cause = match[1]
            self.dropped_connection_count += bool(
                re.search(r"bootstrap-\d+ broker_version=\(", match.string)
            )


#: The errors of all clients in the process. Used only for the text of error messages.
connection_errors = _ConnectionErrorLogHandler()


def apply_global_patches() -> None:
    """Silence the library's logger, and replace the functions that no option configures."""
    # The library logs every retry at ERROR, and message contents and credentials at DEBUG.
    # Failures reach the user as exceptions instead.
    _library_logger.setLevel(logging.ERROR)
    _library_logger.addHandler(connection_errors)
    _library_logger.propagate = False
    default_records.zstd_encode = partial(zstd.compress, options=_FAST_ZSTD_OPTIONS)
    # The library's gzip level is 9.
    default_records.gzip_encode = partial(gzip.compress, compresslevel=1)
    Fetcher.PartitionRecords._contains_abort_marker = staticmethod(_contains_abort_marker)


def _contains_abort_marker(batch: Any) -> bool:
    """Return whether `batch` aborts a transaction.

    Compaction removes an obsolete commit or abort marker, but keeps its empty batch to preserve the
    producer's epoch. The library raises `RuntimeError` on such a batch.
    """
    return batch.is_control_batch and any(record.abort for record in batch)


class _BoundedBatch(default_records.DefaultRecordBatch):
    """A compressed batch that is parsed as a stream if it decompresses to over `max_bytes`."""

    _buffer: bytearray

    def __init__(self, buffer: bytearray, max_bytes: int) -> None:
        super().__init__(buffer)
        self._max_bytes = max_bytes

    def __iter__(self) -> Iterator[Any]:
        payload = memoryview(self._buffer)[self.HEADER_STRUCT.size :]
        data = open_decompressor(self.compression_type, payload).read(self._max_bytes + 1)
        if len(data) > self._max_bytes:
            return self._stream_records(payload)
        self._buffer, self._pos, self._decompressed = bytearray(data), 0, True
        return self

    def _stream_records(self, payload: memoryview) -> Iterator[Any]:
        stream = open_decompressor(self.compression_type, payload)
        is_append_time = self.timestamp_type == self.LOG_APPEND_TIME
        for record in read_records(stream, self.records_count, self._max_bytes):
            create_time = self.first_timestamp + record.timestamp_delta
            yield default_records.DefaultRecord(
                record.size, self.base_offset + record.offset_delta,
                self.max_timestamp if is_append_time else create_time, self.timestamp_type,
                record.key, record.value, [],
            )  # fmt: skip


class _BoundedRecords:
    """Wraps the batches of a fetch response, and replaces each compressed one."""

    def __init__(self, records: Any, max_bytes: int) -> None:
        self._records, self._max_bytes = records, max_bytes

    def next_batch(self) -> Any:
        batch = self._records.next_batch()
        if isinstance(batch, default_records.DefaultRecordBatch) and batch.compression_type:
            return _BoundedBatch(batch._buffer, self._max_bytes)
        return batch


class _BoundedFetcher(Fetcher):
    """Limits decompressed bytes. The library limits only compressed bytes and record counts."""

    max_record_bytes: int

    def PartitionRecords(self, offset: int, partition: Any, records: Any, **options: Any) -> Any:
        bounded_records = _BoundedRecords(records, self.max_record_bytes)
        return Fetcher.PartitionRecords(offset, partition, bounded_records, **options)

    def fetched_records(self, *arguments: Any, **options: Any) -> Any:
        self._poll_bytes = 0
        return super().fetched_records(*arguments, **options)

    def _append(self, drained: Any, part: Any, max_records: int, update_offsets: bool) -> int:
        previous_bytes = part.bytes_read
        chunk_size = min(max_records, _POLL_CHUNK_RECORD_COUNT)
        record_count: int = super()._append(drained, part, chunk_size, update_offsets)
        self._poll_bytes += part.bytes_read - previous_bytes
        # The caller stops once the returned counts add up to its record limit.
        return max_records if self._poll_bytes >= _MAX_POLL_BYTES else record_count


def limit_decompression(consumer: KafkaConsumer, max_record_bytes: int) -> None:
    """Bound the memory of `consumer.poll`, whatever the compression ratio of the records.

    A compressed value of more than `max_record_bytes` is returned as a `TruncatedValue`.
    """
    consumer._fetcher.__class__ = _BoundedFetcher
    consumer._fetcher.max_record_bytes = max_record_bytes


def bootstrap_client[Client](
    client_type: Callable[..., Client], settings: dict[str, Any], timeout_ms: int
) -> Client:
    """Return a connected client.

    Raises `SaslAuthenticationFailedError` for a failed login, which the library reports as a
    timeout, and `KafkaTimeoutError` for any other failure to connect within `timeout_ms`.
    """
    connection_errors.last_cause = _UNKNOWN_CAUSE
    client_errors, calling_thread = _ConnectionErrorLogHandler(), threading.current_thread()
    # The library leaves its I/O thread running when it fails to connect.
    with ExitStack() as on_failure:

        def create_network_client(**configs: Any) -> KafkaNetClient:
            network = on_failure.enter_context(closing(KafkaNetClient(**configs)))
            # The library accepts this option but does not pass it to its metadata requests.
            network.cluster.config["allow_auto_create_topics"] = configs.get(
                "allow_auto_create_topics", False
            )
            client_errors.addFilter(
                lambda _: threading.current_thread() in (calling_thread, network._net._io_thread)
            )
            _library_logger.addHandler(client_errors)
            return network

        try:
            client = client_type(
                **settings, bootstrap_timeout_ms=timeout_ms, kafka_client=create_network_client
            )
        except errors.KafkaTimeoutError:
            if "sasl_mechanism" in settings and (
                "Sasl" in client_errors.last_cause or client_errors.dropped_connection_count > 1
            ):
                raise errors.SaslAuthenticationFailedError from None
            raise
        finally:
            _library_logger.removeHandler(client_errors)
        on_failure.pop_all()
    return client


def needs_rejoin(consumer: KafkaConsumer) -> bool:
    """Return whether the next poll of `consumer` would start a join. No public call tells."""
    return bool(consumer._coordinator.need_rejoin())


def request_rejoin(consumer: KafkaConsumer) -> None:
    """Make the next poll of a rebalancing `consumer` continue the join.

    If a metadata change started the join, the library's rejoin condition clears as soon as the
    leader has assigned. No later poll would collect the result, and the rebalance would never end.
    """
    consumer._coordinator.request_rejoin()


def send_messages(
    producer: KafkaProducer, partition: TopicPartition, messages: Sequence[Message], timestamp: int
) -> list[tuple[Any, int]]:
    """Queue `messages` in order. Return each batch's first send future and its message count.

    A worker sends two messages per row, and `producer.send` for each would cost more than
    inference. Only the first message of a batch goes through `send`, which does the bookkeeping.
    The rest are appended to that batch directly, and succeed or fail with it.
    """
    batch_futures, index, accumulator = [], 0, producer._accumulator
    while index < len(messages):
        topic, partition_index, key, value = messages[index]
        future = producer.send(topic, value, key, None, partition_index, timestamp)
        first_index, index = index, index + 1
        with accumulator._tp_lock(partition):
            batches = accumulator._batches[partition]
            if batches and batches[-1].produce_future is future._produce_future:
                append = batches[-1].records.append
                while index < len(messages) and (
                    append(timestamp, messages[index].key, messages[index].value, ()) is not None
                ):
                    index += 1
        batch_futures.append((future, index - first_index))
    return batch_futures


def call_with_timeout[Result](function: Callable[[], Result], timeout_ms: int) -> Result:
    """Return `function()`, or raise `KafkaTimeoutError` after `timeout_ms`.

    The library's transactional calls never time out, so they run on a thread that can be abandoned.
    """
    future = Future[Result]()

    def call_function() -> None:
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=call_function, name="commit", daemon=True).start()
    try:
        return future.result(timeout_ms / 1000)
    except TimeoutError:
        raise errors.KafkaTimeoutError(
            f"No response to the commit within {timeout_ms} ms"
        ) from None


def close_without_flush(producer: KafkaProducer) -> None:
    """Close `producer` and drop its unsent messages, which the library's `close` would flush."""
    producer._sender.force_close()
    with suppress(errors.KafkaError):
        producer.close(timeout=0)
    producer._closed = True
