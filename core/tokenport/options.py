"""The options of calls and tokenizers. Those of `encode` are named as in `transformers`."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

import pydantic
from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, PositiveInt, ValidationError

from tokenport.errors import InvalidRequestError

Side = Literal["left", "right"]
Device = Literal["auto", "cpu", "gpu"]
PositiveInt32 = Annotated[int, Field(ge=1, lt=2**31)]
NonNegativeInt32 = Annotated[int, Field(ge=0, lt=2**31)]
NO_LIMIT = 1 << 62
Limit = Annotated[PositiveInt, pydantic.BeforeValidator(lambda limit: limit or NO_LIMIT)]
_STRICT = ConfigDict(extra="forbid", frozen=True, strict=True, use_attribute_docstrings=True)


class Options(BaseModel):
    """A field that is null has its default."""

    @pydantic.model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, fields: Any) -> Any:
        if not isinstance(fields, dict) or all(value is not None for value in fields.values()):
            return fields
        known = cls.model_fields
        return {key: item for key, item in fields.items() if item is not None or key not in known}


class PromptOptions(Options):
    model_config = _STRICT

    prompt_name: str | None = None
    """Prefix each text with this prompt of an embedding model. Default: the model's, if any."""
    prompt: Annotated[str, Field(max_length=1 << 14)] | None = None
    """Instead of `prompt_name`: a literal prefix, or an empty string for none."""


class EncodeOptions(PromptOptions):
    """Everything about an encode call but its texts."""

    is_split_into_words: bool = False
    """Each text is a list of words."""
    add_special_tokens: bool = True
    """Apply the model's template."""
    split_special_tokens: bool | None = None
    """Tokenize special tokens written in a text as ordinary text. Not a sanitizer. Default: the
    model's, else false."""
    max_length: PositiveInt32 | None = None
    """Row length, special tokens included. Default: the model's."""
    max_first_length: PositiveInt32 | None = None
    """Truncate each first text of a pair to this many tokens beforehand."""
    truncation: bool | Literal["longest_first", "only_first", "only_second"] | None = None
    """Default: true if `max_length` is given or windows are asked for, else false."""
    truncation_side: Side | None = None
    """Default: the model's, else `right`."""
    padding: bool | Literal["longest", "max_length"] = False
    """Make all rows equally long. True means `longest`."""
    padding_side: Side | None = None
    """Default: the model's, else `right`."""
    pad_to_multiple_of: PositiveInt32 | None = None
    """Round the padded length up. When truncating, `max_length` must be a multiple of it."""
    pad_token_id: NonNegativeInt32 | None = None
    """Default: the model's."""
    return_overflowing_tokens: bool = False
    """Give one row per window, so that truncation loses nothing."""
    stride: NonNegativeInt32 = 0
    """Tokens shared by neighbouring windows."""
    return_attention_mask: bool = True
    """1 on tokens, 0 on padding."""
    return_token_type_ids: bool | None = None
    """The template's type of each token. Default: true for pairs, if the model takes them."""
    return_special_tokens_mask: bool = False
    """1 on template tokens and padding."""
    return_offsets_mapping: bool = False
    """Each token's start and end in its text; (0, 0) on template tokens and padding."""
    return_sequence_ids: bool = False
    """0 on the first text, 1 on the second, -1 on template tokens and padding."""
    return_word_ids: bool = False
    """The word that each token belongs to; -1 on template tokens and padding."""
    offset_unit: Literal["char", "byte", "utf16"] = "char"
    """What offsets count: code points, UTF-8 bytes or UTF-16 code units."""
    dtype: Literal["int32", "int64"] = "int32"
    """The type of the per-token tensors."""
    device: Device = "auto"
    """`auto` sends the batch where it will finish sooner."""


class ChunkOptions(PromptOptions):
    """Everything about a call for chunks but its texts."""

    max_length: PositiveInt32 | None = None
    """The most tokens in a chunk, with special tokens and the prompt. Default: the model's."""
    stride: NonNegativeInt32 = 0
    """The most tokens that neighbouring chunks share."""
    add_special_tokens: bool = True
    """Count the tokens of the model's template."""
    split_special_tokens: bool | None = None
    """Count special tokens written in a text as ordinary text. Default: as in encoding."""
    offset_unit: Literal["char", "byte", "utf16"] = "char"
    """What `start` and `end` count: code points, UTF-8 bytes or UTF-16 code units."""


class LoadOptions(Options):
    """How a model is read."""

    model_config = ConfigDict(frozen=True, strict=True, use_attribute_docstrings=True)

    max_length: PositiveInt32 | None = None
    """In place of the model's own."""
    as_transformers: bool = False
    """Use the pipeline that the installed `transformers` builds."""


class Resources(Options):
    """What a tokenizer may use."""

    model_config = ConfigDict(extra="forbid", frozen=True, use_attribute_docstrings=True)

    device: Device = "auto"
    """The default of calls. With `cpu`, no GPU is ever touched."""
    threads: PositiveInt | None = None
    """Cores that one large batch may use. Default: all that the process may."""
    memo_bytes: NonNegativeInt = 32 << 20
    """The table of known words, which all threads share."""
    gpu_memory: PositiveInt = 1 << 30
    """The process's budget on the device."""
    max_result_bytes: Limit = NO_LIMIT
    """Larger results are refused before they are allocated."""
    max_reference_bytes: Limit = NO_LIMIT
    """The most text in one call, if the reference library serves the model."""


def parse_options[Schema: BaseModel](schema: type[Schema], fields: Mapping[str, Any]) -> Schema:
    try:
        return schema.model_validate(fields)
    except ValidationError as error:
        raise convert_validation_error(error) from None


def convert_validation_error(error: ValidationError) -> InvalidRequestError:
    """One clause per bad field. A union reports each of its members, so those are joined."""
    reasons: dict[str, list[str]] = {}
    for problem in error.errors(include_input=False):
        field = str(problem["loc"][0])[:80] if problem["loc"] else "request"
        unknown = problem["type"] == "extra_forbidden"
        reasons.setdefault(field, []).append("unknown field" if unknown else problem["msg"])
    clauses = {field: ", or ".join(dict.fromkeys(texts)) for field, texts in reasons.items()}
    (field, reason), *others = clauses.items()
    return InvalidRequestError("; ".join([reason, *map(": ".join, others[:4])]), field)
