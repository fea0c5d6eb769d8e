"""Records the ids that vLLM's Python render server returns for the tests' chat requests.

Run it with a Python that has vLLM, which needs no GPU for this:
CUDA_VISIBLE_DEVICES= VLLM_TARGET_DEVICE=cpu python -m tests.heavy.record_vllm [MODEL...]
"""

import asyncio
import json
import sys
from datetime import date
from tempfile import TemporaryDirectory

import httpx
import vllm
from vllm.config import VllmConfig
from vllm.entrypoints.launchers.render import entry
from vllm.utils.argparse_utils import FlexibleArgumentParser

from tests.support.chat_models import MAX_LENGTH, MODELS, create_model_directory
from tests.support.chat_requests import RECORDED, REJECTED, ROUTES, TRUNCATED, compute_fingerprint


async def create_client(directory):
    from vllm.entrypoints.common.cli_args import make_arg_parser

    parser = "openai" if directory.name == "gpt-oss" else "hermes"
    flags = f"--served-model-name m --enable-auto-tool-choice --tool-call-parser {parser}"
    arguments = make_arg_parser(FlexibleArgumentParser()).parse_args(
        ["--model", str(directory), "--max-model-len", str(MAX_LENGTH), *flags.split()]
    )
    config = entry.AsyncEngineArgs.from_cli_args(arguments).create_model_config()
    config.quantization = None
    app = entry.build_app(arguments, ("render",))
    await entry.init_render_app_state(VllmConfig(model_config=config), app.state, arguments)
    transport = httpx.ASGITransport(app, raise_app_exceptions=False)
    return httpx.AsyncClient(transport=transport, base_url="http://localhost")


async def fetch_fingerprints(client, path, requests):
    results = {}
    for name, request in requests.items():
        response = await client.post(path, json={"model": "m", **request})
        ids = response.json().get("token_ids")
        results[name] = compute_fingerprint(ids) if response.is_success else REJECTED
        print(json.dumps([path, name, ids or response.text]))
    return results


async def record_models(models):
    recorded = json.loads(RECORDED.read_text()) if RECORDED.exists() else {}
    for model in models:
        with TemporaryDirectory() as parent:
            client = await create_client(create_model_directory(model, parent))
            print(json.dumps(model))
            results = {
                path: await fetch_fingerprints(client, path, requests)
                for path, requests in ROUTES.items()
            }
            if model == "qwen3":
                results["truncated"] = await fetch_fingerprints(
                    client, "/v1/chat/completions/render", TRUNCATED
                )
        recorded[model] = {"vllm": vllm.__version__, "date": str(date.today()), **results}
        lines = (f"{json.dumps(name)}: {json.dumps(entry)}" for name, entry in recorded.items())
        RECORDED.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    asyncio.run(record_models(sys.argv[1:] or MODELS))
