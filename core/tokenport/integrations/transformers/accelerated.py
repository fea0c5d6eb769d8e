"""The methods that replace a `transformers` tokenizer's encoding and decoding.

They come just before `TokenizersBackend` in the MRO, so a model class's overrides take precedence.
A call that is unsupported or rejected falls back to the inherited method, for its result or error.
"""

import copy
import math
import sys
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np
from tokenizers.models import Unigram
from transformers import TokenizersBackend

from tokenport.decoding.rows import to_row
from tokenport.errors import InvalidRequestError, InvalidTextError, LimitError
from tokenport.integrations.transformers import plans
from tokenport.integrations.transformers.backend_tracker import BackendTracker, CompiledBackend
from tokenport.integrations.transformers.encodings import LazyEncodings, build_batch_encoding
from tokenport.integrations.transformers.outputs import build_single_result, to_lists, to_tensors
from tokenport.integrations.transformers.plans import CallPlan, Keywords, plan_encode_plus
from tokenport.runtime.log import log

Planner = Callable[[Any, CompiledBackend, Keywords], CallPlan | None]

_INPUT_ERRORS = InvalidRequestError, InvalidTextError, LimitError
_MAX_PLAN_COUNT = 256
_CHARS_PER_TOKEN = 4
_BACKEND_PROPERTIES = ("backend_tokenizer", "decoder")


class AcceleratedBackend(TokenizersBackend):  # type: ignore[misc]
    _tracker: BackendTracker

    @property
    def _tokenizer(self) -> Any:
        """Any caller may change the backend. Only the base class is known to retain none of it."""
        caller = sys._getframe(1)
        is_base_class = caller.f_globals.get("__name__") == TokenizersBackend.__module__
        if not is_base_class or caller.f_code.co_name in _BACKEND_PROPERTIES:
            self._tracker.is_exposed = True
            self._tracker.record_added_tokens(self.__dict__["_tokenizer"])
        self._tracker.current = None
        return self.__dict__["_tokenizer"]

    @_tokenizer.setter
    def _tokenizer(self, backend: Any) -> None:
        previous = self.__dict__.get("_tracker")
        self._tracker = BackendTracker(previous.resources if previous else {})
        self.__dict__["_tokenizer"], self._tracker.is_exposed = backend, True

    def _add_tokens(self, *args: Any, **keywords: Any) -> Any:
        self._tracker.record_added_tokens(self.__dict__["_tokenizer"])
        return super()._add_tokens(*args, **keywords)

    def __call__(self, text: Any = None, text_pair: Any = None, *args: Any, **keywords: Any) -> Any:
        result = None if args else _try_encode(self, plans.plan_call, text, text_pair, keywords)
        return super().__call__(text, text_pair, *args, **keywords) if result is None else result

    def encode(self, text: Any, text_pair: Any = None, *args: Any, **keywords: Any) -> Any:
        options = keywords | plans.IDS_ONLY
        if args or (result := _try_encode(self, plans.plan_call, text, text_pair, options)) is None:
            return super().encode(text, text_pair, *args, **keywords)
        return result.data["input_ids"]

    def _encode_plus(self, text: Any, text_pair: Any = None, *args: Any, **keywords: Any) -> Any:
        result = None if args else _try_encode(self, plan_encode_plus, text, text_pair, keywords)
        return result or super()._encode_plus(text, text_pair, *args, **keywords)

    def decode(self, token_ids: Any, skip_special_tokens: bool = False, **keywords: Any) -> Any:
        is_batch = _is_batch(token_ids)
        rows = token_ids if is_batch else [to_row(token_ids)]
        texts = _try_decode(self, rows, skip_special_tokens, keywords)
        if texts is None:
            return super().decode(token_ids, skip_special_tokens, **keywords)
        return texts if is_batch else texts[0]

    def batch_decode(
        self, sequences: Any, skip_special_tokens: bool = False, *args: Any, **keywords: Any
    ) -> Any:
        texts = None
        if not args and type(self).decode is AcceleratedBackend.decode and _is_batch(sequences):
            texts = _try_decode(self, sequences, skip_special_tokens, keywords)
        return texts or super().batch_decode(sequences, skip_special_tokens, *args, **keywords)


def copy_exactly[T](tokenizer: T) -> T:
    """`deepcopy` goes through JSON, which rounds Unigram's scores, so the model is shared."""
    clone = copy.deepcopy(tokenizer)
    if isinstance(tokenizer, TokenizersBackend) and isinstance(clone, TokenizersBackend):
        model = tokenizer.backend_tokenizer.model
        if isinstance(model, Unigram):
            clone.backend_tokenizer.model = model
    return clone


def accelerate_in_place[T](tokenizer: T, resources: dict[str, Any]) -> T:
    if not isinstance(tokenizer, TokenizersBackend):
        name = type(tokenizer).__name__
        log.warning("%s is not accelerated: it is not built on the `tokenizers` library", name)
        return tokenizer
    _get_compiled(_attach_tracker(tokenizer, BackendTracker(resources)))
    return tokenizer


def _attach_tracker(tokenizer: Any, tracker: BackendTracker) -> Any:
    vars(tokenizer)["_tracker"] = tracker
    if not isinstance(tokenizer, AcceleratedBackend):
        tokenizer.__class__ = _make_subclass(tokenizer.__class__)
    return tokenizer


@lru_cache(64)
def _make_subclass(base_class: Any) -> Any:
    """Keeps the name and module of `base_class`, which `save_pretrained` records."""

    def reduce(self: Any) -> tuple[Any, ...]:
        clone = object.__new__(base_class)
        vars(clone).update(vars(self))
        return _attach_tracker, (clone, self._tracker)

    members = {name: getattr(base_class, name) for name in ("__module__", "__doc__")}
    members["__reduce__"] = reduce
    if base_class is TokenizersBackend:
        return type(base_class.__name__, (AcceleratedBackend,), members)
    if "__init__" in vars(base_class):  # `from_pretrained` looks for it in the class itself.
        members["__init__"] = base_class.__init__
    return type(base_class.__name__, (base_class, AcceleratedBackend), members)


def _get_compiled(tokenizer: Any) -> CompiledBackend | None:
    fields = tokenizer.__dict__
    tracker: BackendTracker = fields["_tracker"]
    # The attribute and this argument are two references; a third means that a caller has one.
    is_shared = tracker.is_exposed or sys.getrefcount(fields["_tokenizer"]) > 2
    if is_shared or (compiled := tracker.current) is None:
        return tracker.find_compiled(tokenizer, fields["_tokenizer"])
    return compiled


def _try_encode(tokenizer: Any, planner: Planner, text: Any, pair: Any, keywords: Keywords) -> Any:
    if (compiled := _get_compiled(tokenizer)) is None:
        return None
    key, settings = (planner, *keywords.items()), plans.get_settings(tokenizer)
    try:
        planned_for, plan = compiled.plans.get(key) or (None, None)
    except TypeError:  # No plan supports an unhashable argument.
        return None
    if planned_for != settings:
        # A call may skip `_encode_plus` only if the model's class does not override it.
        is_overridden = type(tokenizer)._encode_plus is not AcceleratedBackend._encode_plus
        if is_overridden and planner is plans.plan_call:
            return None
        try:
            plan = planner(tokenizer, compiled, keywords)
        except ValueError:
            return None
        if len(compiled.plans) >= _MAX_PLAN_COUNT:
            compiled.plans.clear()
        compiled.plans[key] = settings, plan
    if plan is None:
        return None
    try:
        as_words = bool(plan.options.get("is_split_into_words"))
        is_single = type(text) is str and pair is None and not as_words
        if is_single and (result := _encode_one_text(tokenizer, compiled, plan, text)) is not None:
            return result
        inputs = plans.read_inputs(text, pair, as_words)
        return None if inputs is None else _encode_batch(tokenizer, compiled, plan, inputs)
    except _INPUT_ERRORS:
        return None


def _encode_one_text(tokenizer: Any, compiled: CompiledBackend, plan: CallPlan, text: str) -> Any:
    """The fast path for one text. Returns None if it needs truncation or other tensors."""
    if plan.ids_options is None or len(text) > _CHARS_PER_TOKEN * plan.max_length:
        return None
    texts = [text]
    batch = compiled.tokenizer.encode(texts, **plan.ids_options)
    count = len(batch["input_ids"])
    if count > plan.max_length:
        return None
    if count > plan.warning_length:
        tokenizer._eventual_warn_about_too_long_sequence(range(count), None, True)
    data = build_single_result(batch, plan, compiled.integers)
    return build_batch_encoding(data, LazyEncodings(compiled, plan.options, texts, None, 1), 1)


def _encode_batch(tokenizer: Any, compiled: CompiledBackend, plan: CallPlan, inputs: Any) -> Any:
    """`inputs` is the result of `read_inputs`."""
    (texts, pairs, is_batch), options = inputs, plan.options
    is_padded, has_windows = "padding" in options, options.get("return_overflowing_tokens")
    if pairs is None and plan.tensor_type is None and plan.max_length == math.inf and not is_padded:
        options = plan.ids_options or options
    batch = compiled.tokenizer.encode(texts, pairs, **options)
    if batch["input_ids"].size > plan.warning_length:
        lengths = np.diff(batch.get_row_offsets())
        for length in lengths[lengths > plan.warning_length][:1]:
            tokenizer._eventual_warn_about_too_long_sequence(range(length), None, True)
    data = None if plan.tensor_type is None else to_tensors(batch, plan)
    data = data or to_lists(batch, plan, compiled.integers)
    if not (is_batch or has_windows or plan.tensor_type is not None):
        data = {name: row for name, (row,) in data.items()}
    if plan.has_lengths:
        data["length"] = np.diff(batch.get_row_offsets()).tolist()
    if has_windows:
        data["overflow_to_sample_mapping"] = batch["overflow_to_sample_mapping"].tolist()
    row_count = len(data.get("overflow_to_sample_mapping", texts))
    encodings = LazyEncodings(compiled, plan.options, texts, pairs, row_count)
    result = build_batch_encoding(data, encodings, 1 if pairs is None else 2)
    if plan.tensor_type is not None and list in map(type, data.values()):
        result.convert_to_tensors(plan.tensor_type)
    return result


def _is_batch(ids: Any) -> bool:
    if isinstance(ids, list | tuple):
        return bool(ids) and (isinstance(ids[0], list | tuple) or getattr(ids[0], "ndim", 0) == 1)
    return getattr(ids, "ndim", 0) == 2 and len(ids) > 0


def _try_decode(tokenizer: Any, rows: Any, skip: bool, keywords: Keywords) -> list[str] | None:
    compiled = _get_compiled(tokenizer) if plans.is_inherited(tokenizer, "_decode") else None
    if compiled is None or type(skip) is not bool:
        return None
    if (cleans := keywords.get("clean_up_tokenization_spaces")) is None:
        cleans = tokenizer.clean_up_tokenization_spaces
    # `transformers` has rules and a warning of its own for cleaning up after BPE.
    if cleans and compiled.tokenizer.model.reference.pipeline_config["model"]["type"] == "BPE":
        return None
    try:
        texts = compiled.tokenizer.decode(rows, skip)
    except _INPUT_ERRORS:
        return None
    return list(map(tokenizer.clean_up_tokenization, texts)) if cleans else texts
