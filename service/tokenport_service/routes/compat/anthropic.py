"""Anthropic's `/v1/messages/count_tokens`."""

from typing import Any, Literal

from tokenport_service.errors import Failure
from tokenport_service.http.route import ErrorDetail, Job, Request
from tokenport_service.operations.chat import CountChat
from tokenport_service.routes import RouteGroup
from tokenport_service.routes.compat import common, vllm
from tokenport_service.wire.json.writer import build_json_response
from tokenport_service.wire.response import Response

ERROR_TYPES = {
    401: "authentication_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}
EXAMPLES = {"A question": {"system": "Be brief.", "messages": vllm.EXAMPLE_MESSAGES}}


class MessagesRequest(common.TemplateRequest):
    """An Anthropic request. Its generation settings are ignored."""

    messages: common.Objects
    """Only text, base64 images, thinking and tool use can be tokenized."""
    system: str | common.Objects | None = None
    thinking: dict[str, Any] | None = None
    output_config: dict[str, Any] | None = None


class TokenCount(common.CompatSchema):
    input_tokens: int


class AnthropicError(common.CompatSchema):
    type: Literal["error"]
    error: ErrorDetail


def build_error(failure: Failure) -> Response:
    status = common.get_compat_status(failure)
    error = {"type": ERROR_TYPES.get(status, "invalid_request_error"), "message": failure.message}
    return build_json_response({"type": "error", "error": error}, status)


ROUTES = RouteGroup(tag="Anthropic", build_error=build_error, error_schema=AnthropicError)


@ROUTES.add("/v1/messages/count_tokens", MessagesRequest, TokenCount, EXAMPLES)
def parse_count_tokens(request: Request) -> Job:
    """Count the served model's prompt tokens for a request in Anthropic's format."""
    body = request.read_json()
    model = common.select_named_model(request, MessagesRequest.model_validate(body).model)
    body_bytes = len(request.body)
    count = CountChat(model, body_bytes, lambda: model.chat.prepare_as_vllm(body, "anthropic", {}))
    return Job(count, lambda result: build_json_response({"input_tokens": int(result.counts[0])}))
