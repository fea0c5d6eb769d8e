"""Detects changes to a `tokenizers.Tokenizer`, and compiles it again after each."""

import copy
import ctypes
import threading
from typing import Any, Self

import numpy as np
import tokenizers
from numpy.typing import NDArray
from tokenizers import normalizers

from tokenport.errors import LoadError
from tokenport.reference.components import build_reference_tokenizer
from tokenport.runtime.forks import lazy_property
from tokenport.runtime.log import log
from tokenport.tokenizer import Tokenizer

_MAX_CACHED_STATES = 4
_IMMEDIATE_COMPILATIONS = 4
_SAMPLED_TOKEN_COUNT = 8  # Training changes a model in place, and its last tokens show that.
_MODEL_SETTINGS = (
    *("alpha", "byte_fallback", "continuing_subword_prefix", "dropout", "end_of_word_suffix"),
    *("fuse_unk", "ignore_merges", "max_input_chars_per_word", "unk_token"),
)


class CompiledBackend:
    """The compiled tokenizer for one state of a backend, and the tables that results need."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer, self.id_limit = tokenizer, tokenizer.info.id_limit
        self.plans: dict[Any, Any] = {}

    @lazy_property
    def has_type_ids(self) -> bool:
        """Whether the template gives any token of a single text a type other than 0."""
        processor = self.tokenizer.model.reference.pipeline_config["post_processor"]
        return any(build_reference_tokenizer(post_processor=processor).encode("a").type_ids)

    @lazy_property
    def integers(self) -> list[int]:
        """Lists of ids share these objects, which is faster than making one for each token."""
        return list(range(max(self.id_limit, 256)))

    @lazy_property
    def token_strings(self) -> NDArray[np.object_]:
        return np.array(self.tokenizer.tokens(range(self.id_limit)), object)

    @lazy_property
    def splitting_reference(self) -> Any:
        """The reference tokenizer for calls with `split_special_tokens`."""
        clone = copy.copy(self.tokenizer.reference)
        clone.model, clone.encode_special_tokens = self.tokenizer.reference.model, True
        return clone

    @lazy_property
    def shows_matched_text(self) -> NDArray[np.bool_]:
        """By id: whether an `Encoding` shows the text that matched in place of the token."""
        reference, flags = self.tokenizer.model.reference, np.zeros(self.id_limit, np.bool_)
        normalizes = reference.pipeline_config["normalizer"] is not None
        for added in reference.added_tokens:
            flags[added.id] = added.lstrip or added.rstrip or (added.normalized and normalizes)
        if (unknown := reference.pipeline_config["model"].get("unk_id")) is not None:
            flags[unknown] = True
        return flags


class BackendTracker:
    """Caches compiled states. A deep copy shares them, and a pickle omits them."""

    def __init__(self, resources: dict[str, Any]) -> None:
        self.resources = resources
        self.current: CompiledBackend | None = None
        """None unless the backend is known to be unchanged since the last `find_compiled`."""
        self.is_exposed = False
        """Whether a caller may hold a component of the backend, so that every call must compare."""
        self._added_tokens: str | None = None
        """The added tokens when a caller last got the backend; None once they were compared."""
        self._model: Any = None
        self._compiled_states: dict[Any, CompiledBackend | None] = {}
        self._compilation_count = self._deferred_call_count = 0
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return BackendTracker, (self.resources,)

    def __deepcopy__(self, memo: Any) -> Self:
        clone = type(self)(self.resources)
        clone._compiled_states = self._compiled_states.copy()
        clone._added_tokens = self._added_tokens
        return clone

    def record_added_tokens(self, backend: Any) -> None:
        """Makes the next `find_compiled` compare added tokens, which is too slow for every call."""
        if self._added_tokens is None and type(backend) is tokenizers.Tokenizer:
            self._check_vocabulary(backend)
            self._added_tokens = repr(backend.get_added_tokens_decoder())

    def _check_vocabulary(self, backend: Any) -> None:
        """Drops all that is compiled if the model was replaced or the added tokens changed."""
        model, recorded = backend.model, self._added_tokens
        is_replaced = self._model is not None and _get_address(model) != _get_address(self._model)
        if is_replaced or (recorded and recorded != repr(backend.get_added_tokens_decoder())):
            self._compiled_states = {}
        self._model, self._added_tokens = model, None

    def find_compiled(self, owner: Any, backend: Any) -> CompiledBackend | None:
        """Returns the compiled form of the current state of `backend`, or None for a fallback."""
        if type(backend) is not tokenizers.Tokenizer:  # Another library has replaced it.
            return None
        try:
            state = _get_state(backend)
        except Exception:  # The reference raises no finer type for a step written in Python.
            return None
        self._check_vocabulary(backend)
        compiled = self._compiled_states.get(state)
        if compiled is not None and backend.id_to_token(compiled.id_limit) is not None:
            self._compiled_states = {}
        # While one thread compiles, other threads and forked children use the fallback.
        states = self._compiled_states
        if state not in states and self._should_compile() and self._lock.acquire(blocking=False):
            try:
                states[state] = self._compile_backend(owner, backend)
                if len(states) > _MAX_CACHED_STATES:
                    del states[next(iter(states))]
            finally:
                self._lock.release()
        self.current = compiled = self._compiled_states.get(state)
        return compiled

    def _should_compile(self) -> bool:
        """Backs off exponentially for a backend that keeps changing, as compiling takes seconds."""
        self._deferred_call_count += 1
        excess = self._compilation_count + 1 - _IMMEDIATE_COMPILATIONS
        return excess <= 0 or self._deferred_call_count >= 1 << (3 * excess)

    def _compile_backend(self, owner: Any, backend: Any) -> CompiledBackend | None:
        self._compilation_count, self._deferred_call_count = self._compilation_count + 1, 0
        source = object.__new__(type(owner))  # Loading from `owner` would set `is_exposed`.
        vars(source).update(vars(owner), _tracker=BackendTracker({}))
        try:
            tokenizer = Tokenizer.load(source, **{"device": "cpu", **self.resources})
            samples = getattr(backend.model, "alpha", None)
            reason = "it samples its splits" if samples else tokenizer.fallback_reason
        except LoadError as error:
            reason = str(error)
        if reason is not None:
            log.warning("%s is not accelerated: %s", type(owner).__name__, reason)
            return None
        tokenizer.warm_up()
        return CompiledBackend(tokenizer)


def _get_address(model: Any) -> int | None:
    """Each read of `backend.model` gives a new object, whose first field points to the model."""
    return ctypes.c_void_p.from_address(id(model) + object.__basicsize__).value


def _get_state(backend: Any) -> tuple[Any, ...]:
    """Returns all settable attributes of `backend` except its vocabulary, in up to 20 µs."""
    model, size = backend.model, backend.get_vocab_size(False)
    steps = backend.normalizer, backend.pre_tokenizer, backend.post_processor, backend.decoder
    last_tokens = map(model.id_to_token, range(size)[-_SAMPLED_TOKEN_COUNT:])
    settings = [getattr(model, name, None) for name in _MODEL_SETTINGS]
    return type(model), size, *last_tokens, *settings, *map(_get_settings, steps)


def _get_settings(step: Any) -> Any:
    if isinstance(step, normalizers.Precompiled):  # Its table is large, and cannot be changed.
        return type(step)
    if isinstance(step, normalizers.Sequence):
        return tuple(_get_settings(step[index]) for index in range(len(step)))
    return None if step is None else step.__getstate__()
