"""The unit of scheduling, `Operation`. A cost of 1 is one byte or token that a kernel processes."""

from abc import ABC, abstractmethod

import numpy as np

from tokenport import Batch
from tokenport_service.models import MIN_GPU_BYTES, ServedModel

# About 5 ms. Equal to MIN_GPU_BYTES, so that `auto` never makes the event loop wait for a GPU.
MAX_EVENT_LOOP_COST = MIN_GPU_BYTES
MIN_THREAD_COST = MAX_EVENT_LOOP_COST + 1
PYTHON_OBJECT_COST = 16  # Of a byte or token that Python or the reference library processes.
SECONDS_PER_COST_UNIT = 2e-8


class Operation[Result](ABC):
    """A constructor does no tokenizing. `run` may be called on any thread."""

    model: ServedModel
    cost: float = 0
    """The estimate for the next `run` and for serializing the result. It selects the executor."""
    has_unbounded_cost = False
    """If set, `run` has a deadline on the event loop, and must be safe to restart on a thread."""
    device = "cpu"  # This and the counts are for metrics, after `run`.
    text_count = token_count = truncated_count = 0

    @abstractmethod
    def run(self) -> Result | None:
        """Returns the result, or None if it has updated `cost` and must be called again."""

    def record_batch(self, batch: Batch) -> Batch:
        self.device, self.token_count = batch.device, batch["input_ids"].size
        if (truncated := batch.get("truncated", batch.get("dropped_messages"))) is not None:
            self.truncated_count = int(np.count_nonzero(truncated))
        return batch
