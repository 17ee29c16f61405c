"""The rows that workers send to the trainer, and the events that it reports."""

from dataclasses import dataclass
from typing import Literal, get_args

import msgspec

from stream.batches.base import BoolArray, ColumnBatch, FloatArray, IntArray, NameArray

#: `refitted` updates only the non-neural members. `rejected` creates no version.
LearningAction = Literal["trained", "refitted", "promoted", "rejected", "rolled_back"]
LEARNING_ACTIONS: tuple[LearningAction, ...] = get_args(LearningAction)


@dataclass(frozen=True)
class TrainingRows(ColumnBatch):
    """Closed rows of the grid. Those of one device are in time order."""

    device: NameArray
    time: IntArray
    #: [row, channel]
    values: FloatArray
    #: False during a transient fault and while the machine is off.
    learnable: BoolArray


class LearningEvent(msgspec.Struct, frozen=True, kw_only=True):
    """One decision of the trainer."""

    action: LearningAction
    #: Event time of the newest row that the trainer had received.
    time: int
    #: The id of the version that serves after the decision.
    model: str | None
    reason: str = ""
    #: Losses on rows that neither network had trained on.
    candidate_loss: float | None = None
    serving_loss: float | None = None
