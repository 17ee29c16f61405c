"""A trainer that runs between a worker's batches, so that a replay cannot outrun the training."""

import threading
from concurrent.futures import ThreadPoolExecutor, wait

from stream.config import Config
from stream.kafka import Heartbeat
from stream.trainer.leader_election import TrainerService

_HEARTBEAT_INTERVAL_SECONDS = 0.5


class InlineTrainer:
    """Takes part in the trainers' election like any other, but trains only when it is called."""

    def __init__(self, config: Config, stop_event: threading.Event) -> None:
        self._service = TrainerService(config, stop_event, is_standalone=False, is_inline=True)
        self._executor = ThreadPoolExecutor(1, "trainer")
        #: False once learning is disabled and a network exists.
        self.is_active = True

    def train_to_offset(self, rows_end_offset: int, heartbeat: Heartbeat) -> int:
        """Learn from the rows topic up to `rows_end_offset`, and call `heartbeat` meanwhile.

        Return an offset of the models topic before which all decisions are written.
        """
        future = self._executor.submit(self._run_iteration, rows_end_offset)
        while not wait([future], _HEARTBEAT_INTERVAL_SECONDS).done:
            heartbeat()
        return future.result()

    def close(self) -> None:
        self._executor.shutdown()
        self._service.save_state()
        self._service.close()

    def _run_iteration(self, rows_end_offset: int) -> int:
        try:
            self.is_active = self._service.run_iteration(rows_end_offset)
        except BaseException:
            self._service.deactivate()
            raise
        trainer = self._service.active_trainer
        return trainer.models_offset if trainer else 0
