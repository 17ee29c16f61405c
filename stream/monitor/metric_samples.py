"""The samples of one metric, before the labels of their pipeline and group are added."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from stream.batches.readings import Labels

type Samples = Iterable[tuple[Labels, float]]


class MetricSamples(NamedTuple):
    metric_type: str
    #: Without the prefix `sensorcast_` and a counter's suffix `_total`.
    name: str
    help_text: str
    #: A number is one sample without labels.
    samples: Samples | float


def build_gauge(name: str, help_text: str, samples: Samples | float) -> MetricSamples:
    return MetricSamples("gauge", name, help_text, samples)


def build_counter(name: str, help_text: str, samples: Samples | float) -> MetricSamples:
    return MetricSamples("counter", name, help_text, samples)


def label_values(label: str, values: Mapping[Any, float]) -> Samples:
    """Return one sample per item of `values`, with its key as the value of `label`."""
    return [({label: str(key)}, value) for key, value in values.items()]
