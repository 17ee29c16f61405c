"""The retry loop that the worker and the trainer share."""

import logging
import threading
from collections.abc import Callable
from contextlib import suppress

from kafka.errors import KafkaError
from tenacity import (
    RetryCallState,
    Retrying,
    retry_if_exception_type,
    sleep_using_event,
    wait_exponential,
)

from stream.config import Config
from stream.kafka.clients import BrokerUnreachableError, translate_kafka_errors

_logger = logging.getLogger(__name__)

_MIN_BACKOFF_SECONDS, _MAX_BACKOFF_SECONDS = 0.1, 5


class StopRequestedError(Exception):
    """Raised between transactions, to exit `run_with_retries` after a stop request."""


def run_with_retries(
    config: Config,
    run_iteration: Callable[[], bool],
    recover: Callable[[], None],
    stop_event: threading.Event,
    *retryable_errors: type[Exception],
) -> None:
    """Call `run_iteration` until it returns False or `stop_event` is set.

    After a Kafka error or one of `retryable_errors`, call `recover` and back off exponentially.
    """

    def handle_failure(state: RetryCallState) -> None:
        error = state.outcome and state.outcome.exception()
        _logger.warning("Resuming from the last commit after a failure: %s", error)
        recover()

    def attempt_iteration() -> bool:
        with translate_kafka_errors(config):
            return not stop_event.is_set() and run_iteration()

    retrying = Retrying(
        retry=retry_if_exception_type((KafkaError, BrokerUnreachableError, *retryable_errors)),
        wait=wait_exponential(_MIN_BACKOFF_SECONDS, _MAX_BACKOFF_SECONDS),
        before_sleep=handle_failure,
        sleep=sleep_using_event(stop_event),
    )
    with suppress(StopRequestedError):
        while retrying(attempt_iteration):
            pass
