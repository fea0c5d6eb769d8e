"""The service's errors, and the mapping from any exception to an HTTP status."""

import builtins
from typing import NamedTuple

from pydantic import ValidationError

from tokenport import InvalidRequestError, InvalidTextError, LimitError, TokenportError
from tokenport.options import convert_validation_error
from tokenport_service import logger


class MalformedBodyError(TokenportError):
    """The request is not valid in its format."""


class UnauthorizedError(TokenportError):
    """The API key is missing or wrong."""


class NotFoundError(TokenportError):
    """There is no such route or model."""


class MethodNotAllowedError(TokenportError):
    """The route takes another method."""


class RequestTimeoutError(TokenportError):
    """The upload was too slow."""


class UnsupportedMediaError(TokenportError):
    """The body's type or encoding is not supported."""


class UnsupportedTransferCodingError(TokenportError):
    """The request's Transfer-Encoding is not `chunked`."""


class OverloadedError(TokenportError):
    """The request would fit, but not now. Retry after `Retry-After` seconds."""


class NotReadyError(TokenportError):
    """The server is warming up or shutting down."""


class ClientDisconnectedError(TokenportError):
    """The client closed its connection before the response."""


ERROR_STATUSES: dict[type[Exception], tuple[int, str]] = {
    MalformedBodyError: (400, "unreadable_body"),
    InvalidTextError: (400, "unreadable_body"),
    UnauthorizedError: (401, "unauthorized"),
    NotFoundError: (404, "not_found"),
    MethodNotAllowedError: (405, "method_not_allowed"),
    RequestTimeoutError: (408, "timeout"),
    LimitError: (413, "too_large"),
    UnsupportedMediaError: (415, "unsupported_media_type"),
    OverloadedError: (429, "overloaded"),
    ClientDisconnectedError: (499, "client_left"),
    UnsupportedTransferCodingError: (501, "not_implemented"),
    NotReadyError: (503, "not_ready"),
    TokenportError: (422, "invalid_request"),
}


class Failure(NamedTuple):
    """An error, for each protocol to format. `message` goes to the caller and never to a log."""

    status: int
    type: str
    message: str
    field: str | None = None
    error_class: builtins.type[Exception] = Exception


def to_failure(error: Exception) -> Failure:
    if isinstance(error, ValidationError):
        error = convert_validation_error(error)
    elif isinstance(error, MemoryError):
        error = LimitError("the server has too little memory for this request; send less input")
    if isinstance(error, TokenportError):
        error_type = next(base for base in type(error).__mro__ if base in ERROR_STATUSES)
        return Failure(*ERROR_STATUSES[error_type], str(error), error.field, type(error))
    logger.error("a request failed unexpectedly", exc_info=error)
    return Failure(500, "internal_error", "the request failed; the server's log has the traceback")


def build_response_limit_error(max_bytes: int) -> LimitError:
    reason = f"the response would exceed the limit of {max_bytes} bytes (--max-reply-bytes)"
    return LimitError(f"{reason}; send fewer texts or request fewer outputs")


def validate_boolean(value: object, name: str) -> bool:
    if type(value) is not bool:
        raise InvalidRequestError("must be true or false", name)
    return value
