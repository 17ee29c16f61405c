"""`sensorcast run`"""

from pathlib import Path

import click

from stream.cli import options
from stream.cli.commands import sensorcast
from stream.config import Config


@sensorcast.command()
@options.config_argument
@options.model_option
@click.option(
    "--history",
    "history_file",
    type=options.EXISTING_FILE,
    help="Past readings that warm up the devices. They raise no alerts.",
)
@click.option("--stop-at-end", is_flag=True, help="Exit after reaching the end of the input.")
@click.option("--no-trainer", is_flag=True, help="Leave training to `sensorcast train`.")
@options.pass_config
def run(
    config: Config,
    model_file: Path | None,
    history_file: Path | None,
    stop_at_end: bool,
    no_trainer: bool,
) -> None:
    """Score and forecast the CONFIG's topics. Start more workers to share the partitions."""
    if not model_file:
        options.require_step_and_channels(config)

    from stream.kafka import clients
    from stream.kafka.admin import (
        ALL_TOPIC_KINDS,
        list_input_partitions,
        prepare_topics,
        require_input_topics,
    )
    from stream.process.log_setup import configure_logging
    from stream.process.signals import stop_on_signals

    configure_logging("worker")
    # Before the slow imports, so that a wrong address or password is reported immediately.
    with clients.translate_kafka_errors(config), clients.create_admin_client(config) as admin:
        partitions = list_input_partitions(admin, config)
        if stop_at_end:
            require_input_topics(config, partitions)
        topics = prepare_topics(admin, config, ALL_TOPIC_KINDS)
    stop_event = stop_on_signals()

    from stream.worker.main import run_worker

    run_worker(
        config,
        topics,
        stop_event,
        model_file=model_file,
        history_file=history_file,
        stop_at_end=stop_at_end,
        start_trainer=not no_trainer,
    )
