import threading

import pytest
from kafka.errors import KafkaTimeoutError, NotCoordinatorError

from stream.config import Config
from stream.kafka.retry import run_with_retries


def run_outcomes(outcomes):
    """Raise or return each of `outcomes` in one iteration. Return recoveries and backoff delays."""
    stop_event, events, remaining = threading.Event(), [], iter(outcomes)
    stop_event.wait = lambda timeout: events.append(float(timeout))

    def run_iteration():
        if isinstance(outcome := next(remaining), Exception):
            raise outcome
        return outcome

    config = Config.from_settings({})
    run_with_retries(config, run_iteration, lambda: events.append("recover"), stop_event, OSError)
    return events


def test_backoff_doubles_to_limit_and_resets_after_success():
    events = run_outcomes(
        [KafkaTimeoutError()] * 7 + [NotCoordinatorError(), True, OSError(), False]
    )
    assert events[::2] == ["recover"] * 9
    assert events[1::2] == pytest.approx([0.1, 0.2, 0.4, 0.8, 1.6, 3.2, 5, 5, 0.1])


def test_other_errors_are_not_retried():
    with pytest.raises(ValueError, match="fatal"):
        run_outcomes([ValueError("fatal")])
