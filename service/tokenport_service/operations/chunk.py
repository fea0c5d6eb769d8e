"""Splitting texts into chunks."""

from typing import Any

from tokenport import ChunkTable
from tokenport_service.models import ServedModel
from tokenport_service.operations.encode import Count
from tokenport_service.scheduling.cost import Operation

_COST_RELATIVE_TO_COUNT = 4
_PROMPT_OPTIONS = ("prompt", "prompt_name")


class FindChunks(Operation[ChunkTable]):
    # A small `max_length` or a large stride multiplies the cost, by a factor that the text decides.
    has_unbounded_cost = True

    def __init__(self, model: ServedModel, texts: Any, options: dict[str, Any]) -> None:
        self.model, self._texts, self._options = model, texts, options
        count = Count(model, texts, None, {name: options.get(name) for name in _PROMPT_OPTIONS})
        self.text_count, self.cost = count.text_count, _COST_RELATIVE_TO_COUNT * count.cost

    def run(self) -> ChunkTable:
        table = self.model.tokenizer.locate_chunks(self._texts, **self._options)
        self.token_count = int(table.counts.sum())
        return table
