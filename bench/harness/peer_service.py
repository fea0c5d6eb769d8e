"""The HTTP peer: an async FastAPI handler with a pydantic body, around one library.

Each workload has a route of its own with its options fixed, so no request pays for a choice.
"""

import json
import pickle
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import orjson
import safetensors.numpy
from jinja2.sandbox import ImmutableSandboxedEnvironment
from pydantic import BaseModel

from bench.harness.engines import ENGINES, Engine, UnsupportedJobError
from bench.harness.workload import Workload

UNSUPPORTED_EXIT_STATUS = 3


class Body(BaseModel):
    texts: list[str] | None = None
    text_pairs: list[str] | None = None
    messages: list[dict[str, str]] | None = None
    ids: list[list[int]] | None = None


def _build_encoder(engine: Engine, directory: Path, workload: Workload) -> Callable[[Body], Any]:
    example = workload.timed[0]
    encode = engine.build_encoder(workload.options, "text_pairs" in example)
    if "messages" in example:
        source = json.loads((directory / "tokenizer_config.json").read_bytes())["chat_template"]
        jinja = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True)
        render = jinja.from_string(source).render
        return lambda body: encode([render(messages=body.messages, add_generation_prompt=True)])
    if "text_pairs" in example:
        return lambda body: encode(body.texts, body.text_pairs)
    return lambda body: encode(body.texts)


def _build_responder(
    engine: Engine, directory: Path, workload: Workload
) -> Callable[[Body], bytes]:
    if workload.route == "decode":
        return lambda body: orjson.dumps({"texts": engine.decode(body.ids)})
    encode = _build_encoder(engine, directory, workload)
    if workload.route == "count":
        return lambda body: orjson.dumps({"counts": list(map(len, engine.to_rows(encode(body))))})
    if not workload.json_response:
        return lambda body: safetensors.numpy.save(
            engine.to_tensors(encode(body), workload.options)
        )
    with_mask = workload.options.get("return_attention_mask", True)
    ones = np.ones(max(workload.sizes) * 2 + 1000, np.int32)

    def respond_with_json(body: Body) -> bytes:
        response = {"input_ids": engine.to_rows(encode(body))}
        if with_mask:
            response["attention_mask"] = [ones[: len(row)] for row in response["input_ids"]]
        return orjson.dumps(response, option=orjson.OPT_SERIALIZE_NUMPY)

    return respond_with_json


def _serve_routes(routes: list[tuple[Callable[[Body], bytes], str]], port: int) -> None:
    # Imported here, so that a library that rejects the model exits without this delay.
    import uvicorn
    from fastapi import FastAPI, Response

    def build_handler(respond: Callable[[Body], bytes], media_type: str) -> Callable[[Body], Any]:
        async def handle(body: Body) -> Response:
            return Response(respond(body), media_type=media_type)

        return handle

    app = FastAPI(openapi_url=None)
    for index, route in enumerate(routes):
        app.post(f"/{index}")(build_handler(*route))
    app.get("/ready")(lambda: "ready")
    uvicorn.run(app, port=port, access_log=False, proxy_headers=False, server_header=False)


def _main() -> None:
    name, directory, workloads, port = pickle.load(sys.stdin.buffer)
    try:
        engine = ENGINES[name](directory)
        routes = [(_build_responder(engine, directory, w), w.response_type) for w in workloads]
    except UnsupportedJobError:
        sys.exit(UNSUPPORTED_EXIT_STATUS)
    _serve_routes(routes, port)


if __name__ == "__main__":
    _main()
