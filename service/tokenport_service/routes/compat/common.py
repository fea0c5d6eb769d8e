"""What the protocols share: lenient request schemas, model selection and token id inputs."""

from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, SkipValidation

from tokenport import InvalidRequestError
from tokenport_service.errors import Failure
from tokenport_service.http.route import Request
from tokenport_service.models import ServedModel
from tokenport_service.operations.decode import Decode
from tokenport_service.wire.json.parsers import ParsedIds

# Without `fail_fast`, a long list of the wrong type would cost an error object per element.
FAIL_FAST = Field(fail_fast=True)
Ids = Annotated[list[int], FAIL_FAST]
IdRows = Annotated[list[Ids], FAIL_FAST]
Strings = Annotated[list[str], FAIL_FAST]
# A tuple's schema would have `prefixItems`, which many OpenAPI tools misread.
Span = Annotated[list[int], Field(min_length=2, max_length=2)]
# The decoder validates ids as it reads them, several times faster than pydantic would.
IdsToDecode = SkipValidation[Ids | IdRows]
# The library validates these. It checks the length first, and copies nothing.
Objects = SkipValidation[list[dict[str, Any]]]

# Other servers never apply a model's `default_prompt_name`.
NO_PROMPT: dict[str, Any] = {"prompt": ""}


class CompatSchema(BaseModel):
    """Unknown keys are ignored, as the original servers ignore them."""

    model_config = ConfigDict(extra="ignore", strict=True, use_attribute_docstrings=True)


class CompatRequest(CompatSchema):
    model: str | None = None
    """Required when several models are served, unless there is a fallback model."""


class TemplateRequest(CompatRequest):
    tools: Objects | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    """Additional template variables."""


def select_any_model(request: Request, name: str | None) -> ServedModel:
    """For servers that never check `name`: it is ignored if a single model is served."""
    return request.select_model(None if request.models.single_model else name)


def select_named_model(request: Request, name: str | None) -> ServedModel:
    """SGLang's clients send the `name` "default" for the only model."""
    is_placeholder = name in ("default", "") and name not in request.models.by_name
    return request.select_model(None if is_placeholder else name)


def get_max_model_len(model: ServedModel) -> int:
    """Clients compare token counts with this, so a model without a limit still needs a number."""
    return model.tokenizer.info.max_length or 2**31 - 1


def build_decode(model: ServedModel, ids: Any, field: str, skips_special: bool) -> Decode:
    """`ids`, the value of the request's `field`, is a flat or a nested list."""
    if type(ids) is ParsedIds:
        return Decode(model, ids.rows, skips_special, field, ids.is_nested)
    if not isinstance(ids, list):
        raise InvalidRequestError("must be a list of token ids, or a list of such lists", field)
    is_nested = bool(ids) and isinstance(ids[0], list)
    return Decode(model, ids if is_nested else [ids], skips_special, field, is_nested)


def check_ids(model: ServedModel, ids: list[int], field: str) -> None:
    max_id = model.tokenizer.info.id_limit - 1
    if ids and not 0 <= min(ids) <= max(ids) <= max_id:
        invalid_id = min(ids) if min(ids) < 0 else max(ids)
        raise InvalidRequestError(f"ids must be from 0 to {max_id}, not {invalid_id}", field)


def get_compat_status(failure: Failure) -> int:
    """Most servers return 400 where the native routes return 422."""
    return 400 if failure.status == 422 else failure.status
