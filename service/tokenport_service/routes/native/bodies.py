"""Reads native request bodies, which are JSON or safetensors, and negotiates the response type."""

import re
from collections.abc import Set
from difflib import get_close_matches
from functools import lru_cache
from typing import Any

from pydantic import BaseModel, ConfigDict

from tokenport import InvalidRequestError
from tokenport.runtime.supervision import reserve_memory
from tokenport_service.errors import UnsupportedMediaError
from tokenport_service.http.route import Request
from tokenport_service.wire.json.parsers import ParsedTexts, parse_texts
from tokenport_service.wire.json.reader import KERNEL_THRESHOLD_BYTES
from tokenport_service.wire.response import JSON
from tokenport_service.wire.safetensors import SAFETENSORS, TEXT_FIELDS, read_safetensors_request

_QUALITY = re.compile(rb";q=(\d(\.\d*)?)")
_FIELD_PARSERS = dict.fromkeys(TEXT_FIELDS, parse_texts)


class NativeSchema(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, use_attribute_docstrings=True)


class NativeRequest(NativeSchema):
    model: str | None = None
    """Required when several models are served, unless there is a fallback model."""


def read_text_request(request: Request, known: Set[str]) -> dict[str, Any]:
    """The fields of a body with `texts`. Large text fields are `Texts` where that is equivalent."""
    if is_safetensors(request.headers.get(b"content-type", JSON)):
        return validate_field_names(read_safetensors_request(request.body, request.reader), known)
    fields = request.read_json(_FIELD_PARSERS)
    for name in TEXT_FIELDS if len(request.body) > KERNEL_THRESHOLD_BYTES else ():
        if type(parsed := fields.get(name)) is ParsedTexts:
            texts, is_list = parsed
            fields[name] = texts
            # With pairs, a string differs from a list of one string. Words must be Python lists.
            if fields.get("is_split_into_words") or ("text_pairs" in fields and not is_list):
                reserve_memory(4 * texts.size + 64 * len(texts))
                fields[name] = [texts[i] for i in range(len(texts))] if is_list else texts[0]
    return validate_field_names(fields, known)


def validate_field_names(fields: dict[str, Any], known: Set[str]) -> dict[str, Any]:
    if not fields.keys() <= known:
        name = next(name for name in fields if name not in known)[:80]
        similar = get_close_matches(name, known, n=1)
        hint = f"did you mean {similar[0]}?" if similar else "/docs lists the fields"
        raise InvalidRequestError(f"unknown field; {hint}", name)
    return fields


@lru_cache(maxsize=16)
def is_safetensors(content_type: bytes) -> bool:
    """False for JSON. Raises UnsupportedMediaError for any other `content_type`."""
    media_type = content_type.partition(b";")[0].strip().lower()
    if media_type not in (JSON, SAFETENSORS):
        reason = "must be application/json or application/x-safetensors"
        raise UnsupportedMediaError(reason, "Content-Type")
    return media_type == SAFETENSORS


@lru_cache(maxsize=16)
def is_safetensors_preferred(accept: bytes) -> bool:
    """Whether `accept` names safetensors, with a quality no lower than the one JSON gets."""
    qualities = {}
    for media_range in accept.lower().translate(None, b" \t").split(b","):
        match = _QUALITY.search(media_range)
        qualities[media_range.partition(b";")[0]] = float(match[1]) if match else 1.0
    json_quality = qualities.get(JSON, qualities.get(b"application/*", qualities.get(b"*/*", 0)))
    return 0 < qualities.get(SAFETENSORS, 0) >= json_quality
