"""A route that takes text or ids, and its request. `routes.RouteGroup` declares routes."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import parse_qs

from pydantic import BaseModel

from tokenport_service.errors import Failure
from tokenport_service.http.upload import Headers
from tokenport_service.models import Models, ServedModel
from tokenport_service.scheduling.cost import Operation
from tokenport_service.settings import Settings
from tokenport_service.wire.json.reader import NO_FIELD_PARSERS, FieldParser, JsonReader
from tokenport_service.wire.json.writer import build_json_response
from tokenport_service.wire.response import Buffer, Response

_RETRY_AFTER = b"retry-after: 1\r\n"
_ERROR_HEADERS = {401: b"www-authenticate: Bearer\r\n", 429: _RETRY_AFTER, 503: _RETRY_AFTER}

ErrorBuilder = Callable[[Failure], Response]


class Request:
    path_params: Mapping[str, str] = {}
    build_error: ErrorBuilder | None = None
    """Overrides `Route.build_error`, on a path that several protocols share."""

    def __init__(self, settings: Settings, models: Models, headers: Headers, query: bytes) -> None:
        self.settings, self.models, self.headers, self._query = settings, models, headers, query
        self.reader, self.model_id = JsonReader(settings.max_texts), ""
        self.body: Buffer = b""  # Decompressed before the route gets it.

    def read_json(self, parsers: Mapping[str, FieldParser] = NO_FIELD_PARSERS) -> dict[str, Any]:
        """Returns the body's members that are not null. It ignores `Content-Type`."""
        fields = self.reader.read(self.body, "the body", parsers)
        if None in fields.values():
            return {name: value for name, value in fields.items() if value is not None}
        return fields

    def select_model(self, name: object = None) -> ServedModel:
        """Returns the model `name`, else that of `?model=`, else the fallback or only one."""
        if name is None and self._query:
            name = parse_qs(self._query.decode(errors="replace")).get("model", [None])[-1]
        model = self.models.find_model(name)
        self.model_id = model.id
        return model


@dataclass(slots=True)
class Job:
    operation: Operation[Any]
    serialize: Callable[[Any], Response]  # Takes the result of `operation`.
    cost_factor: int = 1
    """Multiplies `operation.cost`, for a response with an object or a string for each token."""


class ErrorDetail(BaseModel):
    type: str
    message: str


class ErrorReply(BaseModel):
    error: ErrorDetail


def build_native_error(failure: Failure) -> Response:
    error = {"type": failure.type, "message": failure.message}
    return build_json_response({"error": error}, failure.status)


def build_error_response(failure: Failure, build_error: ErrorBuilder) -> Response:
    """Adds the headers that HTTP requires for the status."""
    response = build_error(failure)
    response.header_lines += _ERROR_HEADERS.get(response.status, b"")
    return response


@dataclass(frozen=True, eq=False)
class Route:
    path: str
    """May contain `{name}` or `{name:path}`, whose values are in `request.path_params`."""
    parse: Callable[[Request], Job]
    """Runs on the event loop or a thread. May raise a TokenportError or a ValidationError."""
    build_error: ErrorBuilder = build_native_error
    # The other fields are only for OpenAPI. Schemas are types that pydantic understands.
    tag: str = "Tokenport"
    request_schema: Any = dict[str, Any]
    response_schema: Any = Any
    error_schema: Any = ErrorReply
    binary_type: str | None = None  # A media type that is read and written besides JSON.
    examples: Mapping[str, Any] = field(default_factory=dict)  # Request bodies by title.
