"""Pushes metrics to a Pushgateway from a separate thread, so that a slow gateway delays no row."""

import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any
from urllib.parse import unquote, urlsplit

from prometheus_client import delete_from_gateway, push_to_gateway
from prometheus_client.exposition import basic_auth_handler, default_handler

from stream.config.base import SECOND
from stream.monitor import Monitor
from stream.monitor.prometheus import create_registry

_logger = logging.getLogger(__name__)
_REQUEST_TIMEOUT_SECONDS = 5


@contextmanager
def push_metrics_in_background(monitor: Monitor, instance: str) -> Iterator[None]:
    """Push to `metrics.pushgateway`, if it is set, under the grouping label `instance`."""
    if (url := monitor.config.metrics.pushgateway) is None:
        yield
        return
    stop_event, options = threading.Event(), _build_client_options(url.get_secret_value(), instance)
    thread = threading.Thread(
        target=_push_until_stopped, args=(options, monitor, stop_event), name="push", daemon=True
    )
    thread.start()
    try:
        yield
    finally:
        stop_event.set()
        thread.join(2 * _REQUEST_TIMEOUT_SECONDS)


def _build_client_options(url: str, instance: str) -> dict[str, Any]:
    """Return the arguments of `push_to_gateway`. `gateway` has no credentials and may be logged."""
    url_parts, handler = urlsplit(url), default_handler
    if url_parts.username:
        username, password = unquote(url_parts.username), unquote(url_parts.password or "")
        handler = partial(basic_auth_handler, username=username, password=password)
    return {
        "gateway": url_parts._replace(netloc=url_parts.netloc.rpartition("@")[2]).geturl(),
        "job": "sensorcast",
        "grouping_key": {"instance": instance},
        "timeout": _REQUEST_TIMEOUT_SECONDS,
        "handler": handler,
    }


def _push_until_stopped(
    options: dict[str, Any], monitor: Monitor, stop_event: threading.Event
) -> None:
    registry, last_push_failed = create_registry(monitor), False
    while not stop_event.is_set():
        try:
            with monitor.track_delivery():
                push_to_gateway(registry=registry, **options)
            last_push_failed = False
        except Exception as error:  # No response of the gateway may prevent the next push.
            if not last_push_failed:
                _logger.warning("Cannot push metrics to %s: %s", options["gateway"], error)
            last_push_failed = True
        stop_event.wait(monitor.config.metrics.push_every / SECOND)
    try:
        # A Pushgateway group never expires, so a stopped worker would appear to be stalled.
        delete_from_gateway(**options)
    except Exception as error:
        _logger.warning(
            "Cannot delete this worker's metrics from %s: %s", options["gateway"], error
        )
