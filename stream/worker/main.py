"""Runs a worker together with its HTTP server, trainer process and watchdog."""

import logging
import threading
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

from stream.config import Config
from stream.kafka import Topics, run_with_retries, translate_kafka_errors
from stream.models.group_models import assign_models, load_models
from stream.models.version import ModelVersion
from stream.monitor import Monitor
from stream.process.log_setup import get_group_logger
from stream.process.memory import configure_gc, retain_freed_memory
from stream.process.thread_limits import limit_to_one_thread
from stream.process.watchdog import Watchdog
from stream.sources.files.reader import read_group_tables
from stream.state.store import StateStore
from stream.topics.active_model import ActiveModelTracker
from stream.topics.cli_session import load_model_registry
from stream.topics.pipeline_identity import claim_pipeline
from stream.trainer.inline_trainer import InlineTrainer
from stream.warm_start import build_warm_pipeline
from stream.web.server import run_http_server
from stream.worker.loop import Worker
from stream.worker.trainer_supervisor import supervise_trainer

_logger = logging.getLogger(__name__)

_HEARTBEAT_INTERVAL_SECONDS = 10.0


def run_worker(
    config: Config,
    topics: Topics,
    stop_event: threading.Event,
    *,
    model_file: Path | None,
    history_file: Path | None,
    stop_at_end: bool,
    start_trainer: bool,
) -> None:
    """Run until `stop_event` is set or, with `stop_at_end`, until the input is processed."""
    limit_to_one_thread()
    config, versions = assign_models(config, load_models(model_file) if model_file else None)
    histories: dict[str | None, StateStore] = {}

    def record_identity() -> bool:
        claim_pipeline(config, topics)
        return False

    with translate_kafka_errors(config), run_http_server(config) as server, ExitStack() as stack:
        _logger.info("The live page, /metrics and the probes are at %s", server.url)
        run_with_retries(config, record_identity, lambda: None, stop_event)
        if stop_event.is_set():
            return
        if history_file:
            with _send_background_heartbeats(server.monitor):
                versions, histories = _load_history(config, topics, history_file, versions)
        needs_trainer = start_trainer and any(
            group.learning.enabled or name not in versions
            for name, group in config.resolve_groups().items()
        )
        inline_trainer = None
        if needs_trainer and stop_at_end:
            inline_trainer = stack.enter_context(closing(InlineTrainer(config, stop_event)))
        elif needs_trainer:
            stack.enter_context(supervise_trainer(config, server.monitor))
        worker = Worker(config, topics, server.monitor, versions, histories)
        worker.stop_event, worker.on_heartbeat = stop_event, Watchdog().reset_timer
        configure_gc()
        retain_freed_memory()
        worker.run(stop_at_end, inline_trainer)
    _logger.info("Worker stopped.")


@contextmanager
def _send_background_heartbeats(monitor: Monitor) -> Iterator[None]:
    """Keep `/healthz` passing during startup work that may exceed its heartbeat timeout."""
    stop_event = threading.Event()

    def send_heartbeats() -> None:
        while not stop_event.wait(_HEARTBEAT_INTERVAL_SECONDS):
            monitor.record_heartbeat()

    threading.Thread(target=send_heartbeats, name="heartbeat", daemon=True).start()
    try:
        yield
    finally:
        stop_event.set()


def _load_history(
    config: Config,
    topics: Topics,
    history_file: Path,
    initial_versions: dict[str | None, ModelVersion],
) -> tuple[dict[str | None, ModelVersion], dict[str | None, StateStore]]:
    """Return by group the version to publish, and a store with the devices of `history_file`.

    A model is trained only for a group that has neither an initial nor a serving version.
    """
    registry, versions, stores = load_model_registry(config, topics), dict(initial_versions), {}
    _logger.info("Reading %s.", history_file)
    for name, table in read_group_tables(history_file, config).items():
        logger, group_config = get_group_logger(_logger, name), config.resolve_groups()[name]
        tracker = ActiveModelTracker(group_config, registry.select_group(group_config))
        if not (version := versions.get(name) or tracker.load_changed_version()):
            logger.info("Training a model on %s.", history_file)
        pipeline = build_warm_pipeline(table, version)
        logger.info(
            "%s contains the history of %d devices, such as %s.",
            history_file,
            pipeline.device_count,
            ", ".join(map(repr, pipeline.store.list_devices()[:3])),
        )
        stores[name] = pipeline.store
        if pipeline.version and not version:
            versions[name] = pipeline.version
    return versions, stores
