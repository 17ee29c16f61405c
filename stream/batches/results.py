"""The output of one call to the pipeline."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from stream.batches.alerts import Alert
from stream.batches.forecasts import AlignedForecasts, Forecasts
from stream.batches.input_faults import InputFaults
from stream.batches.readings import InputStatistics, Labels, Rows
from stream.batches.scores import Scores
from stream.batches.training import TrainingRows


@dataclass(frozen=True)
class ScoredBatch:
    """A bounded batch of rows with their outputs. All batches but `forecasts` align by row."""

    rows: Rows
    scores: Scores
    aligned_forecasts: AlignedForecasts
    forecasts: Forecasts
    #: The id of the serving model version, or None before the first.
    model_id: str | None
    #: None if the config has no `groups`.
    group: str | None = None
    #: By row. The dicts are shared: do not modify them.
    labels: Sequence[Labels] = ()

    def to_training_rows(self) -> TrainingRows:
        return TrainingRows(
            self.rows.device, self.rows.time, self.rows.values, self.scores.learnable
        )


@dataclass
class PipelineResults:
    """The accumulator to which every stage adds its output."""

    scored_batches: list[ScoredBatch] = field(default_factory=list)
    alerts: list[Alert] = field(default_factory=list)
    input_statistics: InputStatistics = field(default_factory=InputStatistics)
    #: The faults that the last call of the grid found.
    input_faults: InputFaults = field(default_factory=InputFaults.create_empty)
    #: Devices that expired, were displaced from a full store, or were reset.
    evicted_devices: list[str] = field(default_factory=list)
