"""Translates a `transformers` call's arguments to encode options. None means a fallback."""

from math import inf
from typing import Any, NamedTuple

from transformers import TokenizersBackend
from transformers.tokenization_utils_base import TruncationStrategy
from transformers.utils import PaddingStrategy, is_torch_available

from tokenport.integrations.transformers.backend_tracker import CompiledBackend
from tokenport.options import EncodeOptions

Keywords = dict[str, Any]

# In the order of the keys of a result.
TENSORS = {
    "token_type_ids": "return_token_type_ids",
    "attention_mask": "return_attention_mask",
    "special_tokens_mask": "return_special_tokens_mask",
    "offset_mapping": "return_offsets_mapping",
}
_SUPPORTED_ARGUMENTS = {
    *TENSORS.values(),
    *("add_special_tokens", "is_split_into_words", "max_length", "pad_to_multiple_of", "padding"),
    *("padding_side", "return_length", "return_overflowing_tokens", "return_tensors", "stride"),
    *("split_special_tokens", "truncation", "verbose"),
}
IDS_ONLY = {"return_attention_mask": False, "return_token_type_ids": False}
_SEQUENCES = (list, tuple)


class CallPlan(NamedTuple):
    options: dict[str, Any]
    """The options for `Tokenizer.encode`, with every model default overridden."""
    ids_options: dict[str, Any] | None
    """The options for untruncated ids alone (the fast path), if all other tensors are constants."""
    tensors: tuple[str, ...]
    constants: dict[str, int]
    """The tensors that have one value throughout, if rows are unpadded and of one text."""
    tensor_type: Any
    has_lengths: bool
    warning_length: float
    """A longer row triggers the warning of `transformers`."""
    max_length: float


def get_settings(tokenizer: Any) -> list[Any]:
    """The attributes that a plan depends on."""
    return [
        tokenizer._special_tokens_map.get("pad_token"),
        tokenizer.padding_side,
        tokenizer.truncation_side,
        tokenizer.model_max_length,
        tokenizer.split_special_tokens,
        *tokenizer.model_input_names,
    ]


def plan_call(tokenizer: Any, compiled: CompiledBackend, arguments: Keywords) -> CallPlan | None:
    """Plans for the keywords of `__call__`, which `transformers` validates and resolves."""
    if arguments.keys() - _SUPPORTED_ARGUMENTS or hasattr(tokenizer, "_switch_to_input_mode"):
        return None
    padding, truncation, max_length, _ = tokenizer._get_padding_truncation_strategies(**arguments)
    resolved = {"padding_strategy": padding, "truncation_strategy": truncation}
    return plan_encode_plus(tokenizer, compiled, arguments | resolved | {"max_length": max_length})


def plan_encode_plus(tokenizer: Any, compiled: CompiledBackend, args: Keywords) -> CallPlan | None:
    get = args.get
    padding = get("padding_strategy", PaddingStrategy.DO_NOT_PAD)
    truncation = get("truncation_strategy", TruncationStrategy.DO_NOT_TRUNCATE)
    pads, truncates = padding != "do_not_pad", truncation != "do_not_truncate"
    has_windows, max_length = bool(get("return_overflowing_tokens")), get("max_length")
    if (
        get("sanitize_control_tokens")
        or get("return_tensors") not in (None, "np", "pt" if is_torch_available() else None)
        or (has_windows and not truncates)
        or (pads and tokenizer.pad_token_type_id)
        or (max_length is None and (truncates or padding == "max_length"))
        or not is_inherited(tokenizer, "_convert_encoding")
        or not is_inherited(tokenizer, "set_truncation_and_padding")
    ):
        return None

    input_names = {"token_type_ids", "attention_mask"}.intersection(tokenizer.model_input_names)
    options: dict[str, Any] = {flag: name in input_names for name, flag in TENSORS.items()}
    options |= {flag: bool(get(flag)) for flag in options if get(flag) is not None}
    tensors = ("input_ids", *(name for name, flag in TENSORS.items() if options[flag]))
    splits = get("split_special_tokens")
    options["split_special_tokens"] = tokenizer.split_special_tokens if splits is None else splits
    options["add_special_tokens"] = get("add_special_tokens", True)
    options["is_split_into_words"] = get("is_split_into_words", False)
    ids_options = options | IDS_ONLY
    if truncates:
        options |= {"truncation": truncation.value, "truncation_side": tokenizer.truncation_side}
        options |= {"return_overflowing_tokens": has_windows, "stride": get("stride", 0)}
    if pads:
        options |= {"padding": padding.value, "pad_token_id": tokenizer.pad_token_id}
        options["padding_side"] = get("padding_side") or tokenizer.padding_side
        options["pad_to_multiple_of"] = get("pad_to_multiple_of")
    if truncates or padding == "max_length":
        options |= {"max_length": max_length, "truncation": truncates and truncation.value}
    if get("return_tensors") is not None:
        options["dtype"] = "int64"

    warns = max_length is None and get("verbose", True)
    warning_length = tokenizer.model_max_length if warns else inf
    uniform = {"attention_mask": 1} | ({} if compiled.has_type_ids else {"token_type_ids": 0})
    constants = {name: uniform[name] for name in tensors if name in uniform}
    needs_only_ids = len(constants) == len(tensors) - 1 and not (
        has_windows or get("return_length") or padding == "max_length" or get("pad_to_multiple_of")
    )
    fast_options = _drop_defaults(ids_options) if needs_only_ids else None
    outputs = tensors, constants, get("return_tensors"), bool(get("return_length"))
    row_limit = options["max_length"] if truncates else inf
    return CallPlan(_drop_defaults(options), fast_options, *outputs, warning_length, row_limit)


def is_inherited(tokenizer: Any, method: str) -> bool:
    """Whether the tokenizer's class inherits `method` from `TokenizersBackend`."""
    return getattr(type(tokenizer), method) is getattr(TokenizersBackend, method)


def read_inputs(text: Any, pair: Any, as_words: bool) -> tuple[Any, Any, bool] | None:
    """Returns copies of `text` and `pair` as batches, and whether they were batches already."""
    if not isinstance(text, _SEQUENCES):
        if not isinstance(text, str) or as_words or not isinstance(pair, str | None):
            return None
        return [text], [pair] if pair else None, False
    if not text or not (pair is None or isinstance(pair, _SEQUENCES)):
        return None
    is_batch = not as_words or isinstance(text[0], _SEQUENCES)
    if not is_batch:
        text, pair = [text], [pair] if pair else None
    elif pair is None and not as_words and isinstance(text[0], _SEQUENCES):
        if not all(isinstance(each, _SEQUENCES) and len(each) == 2 for each in text):
            return None
        text, pair = zip(*text, strict=True)
    if pair is not None and len(pair) != len(text):
        return None
    if not as_words:
        return list(text), pair and list(pair), is_batch
    if not all(isinstance(words, _SEQUENCES) for words in (*text, *(pair or ()))):
        return None
    return tuple(map(tuple, text)), pair and tuple(map(tuple, pair)), is_batch


def _drop_defaults(options: dict[str, Any]) -> dict[str, Any]:
    """Each option adds to the time of a short call."""
    fields = EncodeOptions.model_fields
    return {name: value for name, value in options.items() if value is not fields[name].default}
