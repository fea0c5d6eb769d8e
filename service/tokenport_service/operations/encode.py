"""Encoding and counting. The library validates `texts`, `pairs` and `options`."""

from typing import Any

from tokenport import Batch, Call, Counts, Texts
from tokenport_service.models import ServedModel
from tokenport_service.scheduling.cost import MIN_THREAD_COST, PYTHON_OBJECT_COST, Operation

_COST_PER_TEXT, _BATCH_TYPES = 16, (list, Texts)


class Encode(Operation[Batch]):
    __slots__ = ("cost", "text_count", "token_count")  # A class default would slow each store.

    def __init__(self, model: ServedModel, texts: Any, pairs: Any, options: dict[str, Any]) -> None:
        _check_text_counts(model, texts, pairs)
        self.model, self._arguments, self.cost = model, (texts, pairs, options), 0
        self._call: Call | None = None

    def run(self) -> Batch | None:
        """Takes the fast path, which is cheaper than an estimate, or else estimates `cost`."""
        if self._call is not None:
            call, self._call = self._call, None
            return self.record_batch(call.encode())
        texts, pairs, options = self._arguments
        if (batch := self.model.tokenizer.encode_if_short(texts, pairs, options)) is None:
            self._call = call = self.model.tokenizer.prepare(texts, pairs, options)
            self.text_count = len(call)
            self.cost += _estimate_cost(self.model, call, call.most_tokens)
        else:
            self.text_count = len(batch["row_offsets"]) - 1
            self.token_count = len(batch["input_ids"])
            self.cost += self.token_count + _COST_PER_TEXT * self.text_count
        del self._arguments
        return batch


class Count(Operation[Counts]):
    def __init__(self, model: ServedModel, texts: Any, pairs: Any, options: dict[str, Any]) -> None:
        _check_text_counts(model, texts, pairs)
        self.model, self._call = model, (call := model.tokenizer.prepare(texts, pairs, options))
        self.text_count, self.cost = len(call), _estimate_cost(model, call, call.size)

    def run(self) -> Counts:
        counts = self._call.count()
        self.device, self.token_count = counts.device, int(counts.counts.sum())
        return counts


def _check_text_counts(model: ServedModel, texts: Any, pairs: Any) -> None:
    if isinstance(texts, _BATCH_TYPES):
        model.check_count(len(texts), "texts")
    if pairs is not None and isinstance(pairs, _BATCH_TYPES):
        model.check_count(len(pairs), "text_pairs")


def _estimate_cost(model: ServedModel, call: Call, token_count: int) -> int:
    """The reference library and the GPU may block, so they never run on the event loop."""
    cost = token_count + _COST_PER_TEXT * len(call)
    if model.tokenizer.fallback_reason:
        return max(PYTHON_OBJECT_COST * cost, MIN_THREAD_COST)
    return max(cost, MIN_THREAD_COST) if call.resolved.device == "gpu" else cost
