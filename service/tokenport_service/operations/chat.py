"""Rendering conversations, and encoding or counting their prompts."""

from collections.abc import Callable

from tokenport import Batch
from tokenport.chat import ChatCall, ChatCounts
from tokenport_service.models import ServedModel
from tokenport_service.scheduling.cost import MIN_THREAD_COST, PYTHON_OBJECT_COST, Operation

_COST_PER_BODY_BYTE = 1.25  # A prompt is seldom longer than its body, which has keys and escapes.


def _estimate_cost(model: ServedModel, body_bytes: int) -> float:
    cost = _COST_PER_BODY_BYTE * body_bytes
    return cost if model.chat.is_interruptible else max(cost, MIN_THREAD_COST)


class RenderChat[Result](Operation[Result]):
    has_unbounded_cost = True

    def __init__(self, model: ServedModel, body_bytes: int, render: Callable[[], Result]) -> None:
        self.model, self._render, self.cost = model, render, _estimate_cost(model, body_bytes)

    def run(self) -> Result:
        return self._render()


class _TokenizeChat[Result](Operation[Result]):
    """Has two stages: this `run` renders `call`, and the subclass then tokenizes it."""

    has_unbounded_cost = True
    call: ChatCall | None = None

    def __init__(self, model: ServedModel, body_bytes: int, render: Callable[[], ChatCall]) -> None:
        self.model, self._render, self.cost = model, render, _estimate_cost(model, body_bytes)
        if model.tokenizer.fallback_reason:
            self.cost = max(PYTHON_OBJECT_COST * self.cost, MIN_THREAD_COST)
        elif model.tokenizer.resources.device == "gpu":  # The event loop must not wait for it.
            self.cost = max(self.cost, MIN_THREAD_COST)

    def run(self) -> Result | None:
        self.call = call = self._render()
        self.text_count = len(call.texts)
        if call.most_tokens > max(self.cost, MIN_THREAD_COST // PYTHON_OBJECT_COST):
            self.cost = max(call.most_tokens, MIN_THREAD_COST)
        return None


class EncodeChat(_TokenizeChat[Batch]):
    def run(self) -> Batch | None:
        return super().run() if self.call is None else self.record_batch(self.call.encode())


class CountChat(_TokenizeChat[ChatCounts]):
    def run(self) -> ChatCounts | None:
        if self.call is None:
            return super().run()
        counts = self.call.count()
        self.device, self.token_count = counts.device, int(counts.counts.sum())
        return counts
