"""Adds the gateway's routes, which bypass FastAPI, to its OpenAPI document."""

import inspect
import re
from collections.abc import Sequence
from functools import cache
from typing import Any

from fastapi import FastAPI
from fastapi.openapi.constants import REF_TEMPLATE
from pydantic import TypeAdapter
from starlette.routing import compile_path

from tokenport_service.http.gateway import Gateway
from tokenport_service.http.route import Route
from tokenport_service.models import ServedModel

ERRORS = {
    400: "The body is malformed: invalid JSON, invalid UTF-8 or a lone surrogate",
    401: "The API key is missing or wrong",
    404: "The model is not served",
    408: "The upload timed out",
    413: "The request or its response is over a limit",
    415: "The body's type or encoding is not supported",
    422: "The options are invalid",
    429: "The queue or the memory is full; retry after `Retry-After` seconds",
    503: "The server is still warming up",
}
SCHEMA_FIELDS = ("request_schema", "response_schema", "error_schema")
# The keys that identify an example with a conversation, and one with token ids.
CHAT_KEYS, ID_KEYS = {"messages", "input"}, {"ids", "tokens"}
SAMPLE_TEXT = "The ferry leaves at dawn."
NO_TEMPLATE = "No served model has a chat template, so this server rejects conversations."
QUERY_PURPOSE = "For clients that cannot set `model` in the body, which takes precedence."
STRING = {"type": "string"}
MODEL_IN_QUERY = {"name": "model", "in": "query", "description": QUERY_PURPOSE, "schema": STRING}


def describe_routes(app: FastAPI, routes: Sequence[Route], gateway: Gateway) -> None:
    build_fastapi_document, requires_key = app.openapi, bool(gateway.settings.api_key)

    @cache
    def build_document(is_warm: bool) -> dict[str, Any]:
        gateway.models.check_loaded()
        models, document = list(gateway.models), build_fastapi_document()
        keys = [(route, field) for route in routes for field in SCHEMA_FIELDS]
        adapters: Any = [(key, "validation", TypeAdapter(getattr(*key))) for key in keys]
        schemas, definitions = TypeAdapter.json_schemas(adapters, ref_template=REF_TEMPLATE)
        _correct_get_routes(document, models[0])
        components, paths = document["components"], {}
        components["schemas"].update(definitions["$defs"])
        for route in routes:
            route_schemas = [schemas[(route, field), "validation"] for field in SCHEMA_FIELDS]
            examples = _build_examples(route, models, is_warm)
            operation = _describe_operation(route, route_schemas, examples, models[0])
            paths[compile_path(route.path)[1]] = {"post": operation}
        paths |= document["paths"]
        for operation in (operation for path in paths.values() for operation in path.values()):
            if requires_key and "401" in operation["responses"]:
                components["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
                operation["security"] = [{"key": []}]
        return {**document, "paths": paths}

    app.openapi = lambda: build_document(gateway.is_warm)  # type: ignore[method-assign]


def _correct_get_routes(document: dict[str, Any], model: ServedModel) -> None:
    """Replaces 422 by 404: a GET route's only parameter is a model name, which is never invalid."""
    for path in document["paths"].values():
        for parameter in path.get("get", {}).get("parameters", ()):
            parameter["example"] = model.id
        responses = path.get("get", {}).get("responses", {})
        if responses.pop("422", None):
            responses["404"] = {"description": ERRORS[404], "content": {"application/json": {}}}
    for unused in ("HTTPValidationError", "ValidationError"):
        document["components"]["schemas"].pop(unused, None)


def _build_examples(route: Route, models: list[ServedModel], is_warm: bool) -> dict[str, Any]:
    """The examples of `route` that one of `models` supports, with that model's name and ids."""
    examples = {}
    for title, body in route.examples.items():
        is_chat = not CHAT_KEYS.isdisjoint(body)
        if not (model := next((m for m in models if not is_chat or m.chat.is_available), None)):
            continue
        needs_model = len(models) > 1 and "{" not in route.path
        value = {"model": model.id, **body} if needs_model else dict(body)
        # Before warm-up, encoding would block the event loop until the kernels are compiled.
        for key in ID_KEYS.intersection(body) if is_warm else ():
            ids = model.tokenizer.encode(SAMPLE_TEXT, device="cpu", prompt="")["input_ids"].tolist()
            value[key] = [ids] * len(body[key]) if isinstance(body[key][0], list) else ids
        examples[title] = {"value": value}
    return examples


def _describe_operation(
    route: Route, schemas: list[Any], examples: dict[str, Any], model: ServedModel
) -> dict[str, Any]:
    request, response, error = ({"application/json": {"schema": schema}} for schema in schemas)
    request["application/json"]["examples"] = examples
    if route.binary_type:
        binary = {"schema": {"type": "string", "format": "binary"}}
        request[route.binary_type] = response[route.binary_type] = binary
    errors = {str(code): {"description": cause, "content": error} for code, cause in ERRORS.items()}
    summary, _, description = (inspect.getdoc(route.parse) or "").partition("\n")
    if len(examples) < len(route.examples):
        description += f"\n\n{NO_TEMPLATE}"
    in_path = {"in": "path", "required": True, "schema": STRING, "example": model.id}
    parameters = [{"name": name, **in_path} for name in compile_path(route.path)[2]]
    return {
        "operationId": "_".join(re.findall(r"\w+", route.path)),
        "tags": [route.tag],
        "summary": summary,
        "description": description.strip(),
        "parameters": parameters or [MODEL_IN_QUERY],
        "requestBody": {"required": True, "content": request},
        "responses": {"200": {"description": "The result", "content": response}, **errors},
    }
