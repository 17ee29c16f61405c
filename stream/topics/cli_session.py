"""Short-lived access to the models and commands topics, for CLI commands."""

from collections.abc import Iterator
from contextlib import closing, contextmanager

from stream.batches.alerts import DeviceCommand
from stream.config import Config
from stream.kafka import (
    Message,
    Topics,
    TransactionalProducer,
    create_admin_client,
    create_consumer,
    prepare_topics,
)
from stream.topics.device_commands import CommandTable
from stream.topics.model_registry import ModelRegistry
from stream.topics.pipeline_identity import check_pipeline_identity
from stream.topics.time_range_reader import report_kafka_errors


@contextmanager
def open_topic_session(config: Config, kind: str) -> Iterator[Topics]:
    """Prepare the topic of `kind` and yield its metadata. Kafka errors become `UserError`s."""
    with report_kafka_errors(config):
        with create_admin_client(config) as admin:
            topics = prepare_topics(admin, config, sorted({kind, "models"}))
        check_pipeline_identity(config, topics)
        yield topics


def load_model_registry(config: Config, topics: Topics) -> ModelRegistry:
    """Return a registry with all committed records of the models topic."""
    registry = ModelRegistry(config, topics)
    with create_consumer(config, fetch_max_wait_ms=10) as consumer:
        registry.load_records(consumer)
    return registry


def commit_messages(config: Config, topics: Topics, messages: list[Message]) -> None:
    """Write `messages` in one transaction."""
    with closing(TransactionalProducer(config, topics)) as producer:
        producer.commit_messages(messages)


def send_device_commands(config: Config, commands: list[DeviceCommand]) -> None:
    """Write `commands` to the commands topic in one transaction."""
    with open_topic_session(config, "commands") as topics:
        table = CommandTable(config, topics)
        messages = [message for each in commands for message in table.encode_command(each)]
        commit_messages(config, topics, messages)
