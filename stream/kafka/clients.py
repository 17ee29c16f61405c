"""Creates kafka-python clients with the config's security settings and lossless defaults."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from kafka import KafkaAdminClient, KafkaConsumer, KafkaProducer, errors

from stream.config import Config
from stream.errors import UserError
from stream.kafka import patches
from stream.kafka.oauth import TokenEndpointUnavailableError
from stream.kafka.security import build_security_settings

REQUEST_TIMEOUT_MS = 20_000
_FIRST_CONNECT_TIMEOUT_MS, _CONNECT_TIMEOUT_MS = 1_500, 6_000
#: Azure drops an idle connection after 240 s, without notifying the client.
_MAX_IDLE_MS = 180_000
#: Event Hubs closes the connection after a request of more than 1,046,528 bytes.
_EVENT_HUBS_MAX_REQUEST_BYTES = 1_000_000
#: Event Hubs requires more than 20 s, and recommends this value.
_EVENT_HUBS_REQUEST_TIMEOUT_MS = 60_000
#: Above the size of any record that sensorcast writes.
_MIN_RECORD_LIMIT_BYTES = 2**21

patches.apply_global_patches()


class BrokerUnreachableError(UserError):
    """No broker responded. A command exits with this error, but a running service retries."""


def create_producer(config: Config, **settings: Any) -> KafkaProducer:
    """Return an idempotent producer. Its buffer is unbounded: flush it regularly."""
    codec = config.kafka.compression or ("gzip" if _is_event_hubs(config) else "zstd")
    if _is_event_hubs(config):
        settings["max_request_size"] = min(
            settings.get("max_request_size", sys.maxsize), _EVENT_HUBS_MAX_REQUEST_BYTES
        )
    defaults = {
        "compression_type": None if codec == "none" else codec,
        "linger_ms": 20,
        "batch_size": 2**19,
        "max_block_ms": REQUEST_TIMEOUT_MS,
        "metrics_enabled": False,
        # A transaction that closely follows another is always retried once, after this delay.
        "retry_backoff_ms": 5,
    }
    return _connect_client(KafkaProducer, config, defaults | settings)


def create_consumer(config: Config, **settings: Any) -> KafkaConsumer:
    """Return a `read_committed` consumer that starts at the earliest offset and never commits."""
    defaults = {
        "isolation_level": "read_committed",
        "auto_offset_reset": "earliest",
        "enable_auto_commit": False,
        "allow_auto_create_topics": False,
        "max_poll_records": 2000,
        "fetch_max_bytes": 2**24,
        "fetch_max_wait_ms": 100,
        "retry_backoff_ms": 20,
        "metrics_enabled": False,
    }
    consumer = _connect_client(KafkaConsumer, config, defaults | settings)
    patches.limit_decompression(consumer, max(config.input.max_bytes, _MIN_RECORD_LIMIT_BYTES))
    return consumer


def create_admin_client(config: Config) -> KafkaAdminClient:
    return _connect_client(KafkaAdminClient, config, {})


def _is_event_hubs(config: Config) -> bool:
    """Return whether the brokers are an Azure Event Hubs namespace, in any Azure cloud."""
    return ".servicebus." in config.kafka.brokers.lower()


def _connect_client[Client](
    client_type: Callable[..., Client], config: Config, settings: dict[str, Any]
) -> Client:
    brokers = [broker.strip() for broker in config.kafka.brokers.split(",")]
    if any("://" in broker or not broker.rpartition(":")[2].isdigit() for broker in brokers):
        # The value is not quoted, because a URL may contain credentials.
        raise UserError("Invalid kafka.brokers: expected host:port, or several joined by commas.")
    defaults = {
        "bootstrap_servers": brokers,
        "client_id": config.name,
        "request_timeout_ms": (
            _EVENT_HUBS_REQUEST_TIMEOUT_MS if _is_event_hubs(config) else REQUEST_TIMEOUT_MS
        ),
        "reconnect_backoff_max_ms": 1000,
        "connections_max_idle_ms": _MAX_IDLE_MS,
        "metadata_max_age_ms": _MAX_IDLE_MS,
    }
    with translate_kafka_errors(config):
        settings = defaults | build_security_settings(config.kafka) | settings
        # The library retries a failed login until the timeout, so the first attempt is short.
        try:
            return patches.bootstrap_client(
                client_type, settings, min(_FIRST_CONNECT_TIMEOUT_MS, _CONNECT_TIMEOUT_MS)
            )
        except errors.KafkaTimeoutError:
            return patches.bootstrap_client(client_type, settings, _CONNECT_TIMEOUT_MS)


@contextmanager
def translate_kafka_errors(config: Config) -> Iterator[None]:
    """Raise a `UserError` in place of each client error that requires action by the user."""
    kafka = config.kafka
    try:
        yield
    except errors.SaslAuthenticationFailedError, errors.UnsupportedSaslMechanismError:
        principal = f"user {kafka.username!r}" if kafka.username else "the AWS identity"
        credentials = {
            "OAUTHBEARER": "kafka.oauth",
            "AWS_MSK_IAM": "its kafka-cluster:Connect permission, the region",
        }.get(kafka.sasl_mechanism, "kafka.username, the password")
        raise UserError(
            f"Authentication failed for {principal} with {kafka.sasl_mechanism} at "
            f"{kafka.brokers}. Check {credentials} and kafka.sasl_mechanism."
        ) from None
    except TokenEndpointUnavailableError as error:
        raise BrokerUnreachableError(f"{error.args[0]}. Check kafka.oauth.") from None
    except errors.UnsupportedCompressionTypeError:
        raise UserError(
            "Kafka rejected the compression codec. Set kafka.compression to gzip or none."
        ) from None
    except errors.AuthorizationError as error:
        raise UserError(
            f"Kafka denied access: {error}. sensorcast needs Read and Describe on its input "
            "topics. On topics, groups and transactional ids with the prefix "
            f"{config.name!r} it needs Read, Write and Describe, and on those topics also Create "
            "and DescribeConfigs."
        ) from None
    except errors.MessageSizeTooLargeError:
        raise UserError(
            "Kafka rejected a message as too large. If a topic's max.message.bytes was lowered, "
            "restart sensorcast to apply the new limit."
        ) from None
    except errors.KafkaTimeoutError, errors.KafkaConnectionError, errors.NodeNotReadyError:
        raise BrokerUnreachableError(
            f"Cannot reach Kafka at {kafka.brokers} over {kafka.security_protocol} "
            f"({patches.connection_errors.last_cause}). Check that the broker is running, and "
            "check kafka.brokers and kafka.security_protocol."
        ) from None
