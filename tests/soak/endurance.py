"""Nothing grows or goes wrong over many requests, or with many added tokens."""

import asyncio
import random
import string
import tempfile
import time
from collections import Counter

import tokenizers
import uvloop

from tests.service.server_process import GPT2, ServerProcess
from tests.soak.client import Client
from tests.soak.traffic import MODEL_FLAGS, Traffic

CHECK_EVERY = 50


def check_endurance(arguments):
    traffic, outcomes = Traffic(arguments.corpora), Counter()

    async def send(port, indexes):
        client = Client(port)
        for index in indexes:
            request_type, fields = traffic.draw_request()
            status, content = await client.post(*traffic.serialize_request(request_type, fields))
            if status != (422 if request_type == "invalid" else 200):
                outcomes[f"{request_type} got {status}"] += 1
            elif status == 200 and index % CHECK_EVERY == 0:
                outcomes[
                    "right" if traffic.is_correct(request_type, fields, content) else "wrong"
                ] += 1
        client.close()

    async def send_tenth(port):
        indexes = iter(range(arguments.requests // 10))
        await asyncio.gather(*(send(port, indexes) for _ in range(8)))

    with ServerProcess(*MODEL_FLAGS) as server:
        uvloop.run(send_tenth(server.port))
        warm, started, final = server.get_resident_bytes(), time.monotonic(), []
        for _ in range(10):
            uvloop.run(send_tenth(server.port))
            final.append(server.get_resident_bytes())
        seconds = time.monotonic() - started
    correct, incorrect = outcomes.pop("right", 0), outcomes.pop("wrong", 0)
    yield (
        not outcomes,
        f"{arguments.requests:,} requests in {seconds:.0f} s; unexpected: {dict(outcomes)}",
    )
    yield (
        correct and not incorrect,
        f"{incorrect} of {correct + incorrect:,} sampled responses differ from the reference",
    )
    yield (
        max(final) <= 1.05 * warm,
        f"{warm / 1e6:.0f} MB after warm-up, at most {max(final) / 1e6:.0f} MB later",
    )


def check_added_tokens(arguments):
    traffic, rng = Traffic(arguments.corpora), random.Random(0)
    tokenizer = tokenizers.Tokenizer.from_pretrained(GPT2)
    tokenizer.add_tokens(
        ["".join(rng.choices(string.ascii_lowercase, k=rng.randint(6, 12))) for _ in range(20_000)]
    )
    seconds = Counter()
    with tempfile.TemporaryDirectory() as directory:
        tokenizer.save(f"{directory}/tokenizer.json")
        with ServerProcess(
            f"--model=none={GPT2}", f"--model=many={directory}", "--threads=1"
        ) as server:
            for _ in range(200):
                text = traffic.draw_text(50_000)
                for model in ("none", "many"):
                    before = server.read_metric("request_duration_seconds_sum")
                    server.json("/v1/count", model=model, texts=text)
                    seconds[model] += server.read_metric("request_duration_seconds_sum") - before
    ratio = seconds["many"] / seconds["none"]
    yield ratio <= 2, f"20,000 added tokens take {ratio:.2f} times the server's time for none"
