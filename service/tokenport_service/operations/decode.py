"""Decoding. The library validates `rows`: lists of ids, or flat `input_ids` with `row_offsets`."""

from typing import Any

from tokenport import StreamStep, TokenportError
from tokenport_service.models import ServedModel
from tokenport_service.scheduling.cost import Operation

_COST_PER_ID, _COST_PER_STREAM, _COST_PER_STOP_STRING = 4, 100, 50


class Decode(Operation[list[str]]):
    def __init__(
        self, model: ServedModel, rows: Any, skip: bool, field: str = "ids", is_nested: bool = True
    ) -> None:
        """`skip` omits special tokens. `field` and `is_nested` say how the request held `rows`."""
        self.model, self.rows, self._skips_special = model, rows, skip
        self._field, self.is_nested = field, is_nested
        self.text_count, self.token_count = _count_rows_and_ids(model, rows, field)
        self.cost = _COST_PER_ID * self.token_count

    def run(self) -> list[str]:
        try:
            return self.model.tokenizer.decode(self.rows, self._skips_special)
        except TokenportError as error:
            index = (error.field or "").removeprefix("ids") * self.is_nested
            raise type(error)(error.reason, error.field and self._field + index) from None


class DecodeStep(Operation[StreamStep]):
    def __init__(self, model: ServedModel, rows: Any, options: dict[str, Any]) -> None:
        """`options` are those of `Tokenizer.decode_step`."""
        self.model, self._rows, self._options = model, rows, options
        prompt_ids = options.get("prompt_ids", [])
        self.text_count, self.token_count = _count_rows_and_ids(model, rows, "ids")
        self.token_count += _count_rows_and_ids(model, prompt_ids, "prompt_ids")[1]
        stops = options.get("stop", []), options.get("stop_token_ids", [])
        stop_count = sum(len(stop) if type(stop) is list else 1 for stop in stops)
        self.cost = (_COST_PER_ID + stop_count) * self.token_count
        self.cost += (_COST_PER_STREAM + _COST_PER_STOP_STRING * stop_count) * self.text_count

    def run(self) -> StreamStep:
        return self.model.tokenizer.decode_step(self._rows, **self._options)


def _count_rows_and_ids(model: ServedModel, rows: Any, field: str) -> tuple[int, int]:
    if isinstance(rows, dict):
        return len(rows["row_offsets"]) - 1, len(rows["input_ids"])
    model.check_count(len(rows), field)
    return len(rows), sum(len(row) for row in rows if type(row) is list)
