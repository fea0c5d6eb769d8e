"""Validates a call's options against each other and the model, and derives what they imply."""

from typing import Any, NamedTuple

import numpy as np

from tokenport.errors import InvalidRequestError
from tokenport.jit import I32
from tokenport.kernels import rows
from tokenport.kernels.offsets import BYTES, CHARS, NO_OFFSETS, UTF16
from tokenport.kernels.rows import NO_TRUNCATION, RAGGED, UNLIMITED, RowLayout
from tokenport.kernels.segment import SPLITS_SPECIAL
from tokenport.loading.model_info import ModelInfo
from tokenport.options import Device, EncodeOptions

PAD_TO_LONGEST = 0
OFFSET_UNITS = {"char": CHARS, "byte": BYTES, "utf16": UTF16}
_STRATEGIES = {
    False: NO_TRUNCATION,
    True: rows.LONGEST_FIRST,
    "longest_first": rows.LONGEST_FIRST,
    "only_first": rows.ONLY_FIRST,
    "only_second": rows.ONLY_SECOND,
}


class ResolvedOptions(NamedTuple):
    options: EncodeOptions
    """With the model's defaults for the boolean options that the caller did not set."""
    layout: RowLayout
    prompt: str
    encode_flags: int
    with_word_ids: bool
    """Whether word ids come from the pre-tokenizer."""
    token_limit: int
    """A text need not be read past this many tokens."""
    width: int
    """RAGGED, PAD_TO_LONGEST or a length."""
    pad_multiple: int
    tensor_names: tuple[str, ...]
    dtype: Any
    reports_truncation: bool
    device: Device
    has_simple_rows: bool
    """Each row is one whole text in the template, and any other tensor is the mask or offsets."""

    @property
    def skips_row_layout(self) -> bool:
        """Whether the rows are simple, and the template adds no token."""
        return self.has_simple_rows and len(self.layout.template) == 2


def resolve_options(
    options: EncodeOptions, info: ModelInfo, template: I32, is_pair: bool, device: Device
) -> ResolvedOptions:
    defaults = {
        "split_special_tokens": info.split_special_tokens,
        "return_token_type_ids": is_pair and info.takes_type_ids,
    }
    unset = {name: value for name, value in defaults.items() if getattr(options, name) is None}
    options = options.model_copy(update=unset)
    layout, width = _build_layout(options, info, template, is_pair)
    prompt = _resolve_prompt(options, info)
    requested = {
        "input_ids": True,
        "attention_mask": options.return_attention_mask,
        "token_type_ids": options.return_token_type_ids,
        "special_tokens_mask": options.return_special_tokens_mask,
        "sequence_ids": options.return_sequence_ids,
        "word_ids": options.return_word_ids,
        "offset_mapping": options.return_offsets_mapping,
    }
    tensor_names = tuple(name for name, is_requested in requested.items() if is_requested)
    # Offsets and word ids are computed together. Offsets also identify the prompt's tokens.
    with_offsets = options.return_offsets_mapping or options.return_word_ids
    with_offsets |= bool(prompt and layout.has_windows)
    unit = OFFSET_UNITS[options.offset_unit] if with_offsets else NO_OFFSETS
    truncates = layout.strategy != NO_TRUNCATION and not layout.has_windows
    stops_early = truncates and not layout.truncates_left and not options.is_split_into_words
    truncates_first = layout.max_first_length != UNLIMITED and not layout.has_windows
    return ResolvedOptions(
        options,
        layout,
        prompt,
        encode_flags=unit | (SPLITS_SPECIAL if options.split_special_tokens else 0),
        with_word_ids=options.return_word_ids and not options.is_split_into_words,
        token_limit=layout.max_text_tokens + 1 if stops_early else UNLIMITED,
        width=width,
        pad_multiple=options.pad_to_multiple_of or 1,
        tensor_names=tensor_names,
        dtype=np.dtype(options.dtype),
        reports_truncation=truncates or truncates_first,
        device=options.device if "device" in options.model_fields_set else device,
        has_simple_rows=(
            (layout.first_copies, is_pair, options.dtype, prompt) == (1, False, "int32", "")
            and (layout.strategy, width) == (NO_TRUNCATION, RAGGED)
            and layout.max_text_tokens + layout.special_count == UNLIMITED
            and set(tensor_names) <= {"input_ids", "attention_mask", "offset_mapping"}
        ),
    )


def _resolve_prompt(options: EncodeOptions, info: ModelInfo) -> str:
    """Never the model's default, which `Tokenizer` applies only to a caller's texts."""
    name, prompt = options.prompt_name, options.prompt
    if (name or prompt) and (options.is_split_into_words or None not in (name, prompt)):
        raise InvalidRequestError("prompt, prompt_name and is_split_into_words exclude each other")
    if name is not None and name not in info.prompts:
        names = ", ".join(info.prompts) or "it has none"
        raise InvalidRequestError(f"must be one of the model's prompts ({names})", "prompt_name")
    return prompt or "" if name is None else info.prompts[name]


def _build_layout(
    options: EncodeOptions, info: ModelInfo, template: I32, is_pair: bool
) -> tuple[RowLayout, int]:
    """Also returns `ResolvedOptions.width`."""
    has_windows, multiple = options.return_overflowing_tokens, options.pad_to_multiple_of or 1
    is_implied = has_windows or options.max_length is not None
    strategy = _STRATEGIES[is_implied if options.truncation is None else options.truncation]
    truncates = strategy != NO_TRUNCATION
    if has_windows and not truncates:
        reason = "windows need truncation; leave out `truncation: false`"
        raise InvalidRequestError(reason, "return_overflowing_tokens")
    if has_windows and is_pair and strategy == rows.LONGEST_FIRST:
        reason = "windows over pairs need `only_first` or `only_second`"
        raise InvalidRequestError(reason, "truncation")

    width = PAD_TO_LONGEST if options.padding else RAGGED
    needs_length = truncates or options.padding == "max_length"
    if not (max_length := options.max_length or (info.max_length if needs_length else UNLIMITED)):
        reason = 'required for truncation, padding="max_length" or chunks'
        raise InvalidRequestError(f"{reason}, because the model has no default", "max_length")
    if truncates and max_length % multiple:
        reason = f"{max_length} must be a multiple of pad_to_multiple_of ({multiple})"
        raise InvalidRequestError(reason, "max_length")
    if options.padding == "max_length":
        width = round_up(max_length, multiple)
        max_length = options.max_length or width

    sources, stride = template[::2].tolist(), options.stride if has_windows else 0
    special_count = sum(source >= 0 for source in sources)
    if truncates and max_length - special_count <= stride:
        reason = f"{max_length} must be more than the template's {special_count} tokens"
        reason += f" plus stride ({stride}); raise max_length or lower stride" if stride else ""
        raise InvalidRequestError(reason, "max_length")
    layout = RowLayout(
        template,
        special_count,
        first_copies=sources.count(rows.FIRST_TEXT),
        second_copies=sources.count(rows.SECOND_TEXT),
        strategy=strategy,
        max_text_tokens=max_length - special_count,
        max_first_length=(is_pair and options.max_first_length) or UNLIMITED,
        has_windows=has_windows,
        stride=stride,
        truncates_left=(options.truncation_side or info.truncation_side) == "left",
        pads_left=(options.padding_side or info.padding_side) == "left",
        pad_id=info.pad_token_id if options.pad_token_id is None else options.pad_token_id,
    )
    return layout, width


def round_up(length: int, multiple: int) -> int:
    return -(-length // multiple) * multiple
