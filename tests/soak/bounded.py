"""Every route's worst requests, two at once, in 2 GiB."""

import http.client
import multiprocessing
import re
import resource
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import tokenizers

from bench.harness import corpora
from tests.service.server_process import BERT, ServerProcess, wait_until
from tests.soak import worst_cases as worst
from tests.soak.contract import CHAT_MODEL
from tests.soak.traffic import MODELS
from tokenport_service.app import ROUTES

LIMIT = 2 << 30
SECONDS, HEALTH_SECONDS = 30, 0.25


def check_bounded(arguments):
    with (
        tempfile.TemporaryDirectory() as directory,
        ServerProcess(*build_flags(Path(directory))) as server,
    ):
        if arguments.cap:
            server.process.rlimit(resource.RLIMIT_DATA, (LIMIT, LIMIT))
        context = multiprocessing.get_context("spawn")
        slowest = context.Value("d", 0.0)
        watcher = context.Process(target=_probe_health, args=(server.port, slowest), daemon=True)
        watcher.start()
        try:
            for path, title, build_body, allowed, copies in _generate_cases(arguments):
                if re.search(arguments.case, f"{path} {title}"):
                    passed, finding = _send_case(
                        server, slowest, path, build_body, allowed, copies, arguments.cap
                    )
                    yield passed and watcher.is_alive(), f"{path}, {title}: {finding}"
        finally:
            watcher.kill()
            if server.process.poll() is not None:
                print(f"The server ended with {server.process.poll()}: {server.log[-2000:]}")


def _generate_cases(arguments):
    def prose():
        text = "\n".join(corpora.load_corpus("prose", arguments.corpora)).encode()
        return {
            "texts": (text * (1 + 60 * worst.MIB // len(text)))[: 60 * worst.MIB].decode(
                errors="ignore"
            )
        }

    yield "/v1/encode", "60 MiB of prose", prose, {200}, 1
    yield "/v1/encode", "4 MiB of DNA", lambda: {"texts": worst.make_dna(4 * worst.MIB)}, {200}, 1
    unbroken = {"model": "xlmr", "texts": worst.make_ligatures(4 * worst.MIB)}
    yield "/v1/encode", "4 MiB of U+FDFA", lambda: unbroken, {200}, 1
    for route in ROUTES:
        for title, build_body in worst.WORST_CASES[route.path].items():
            allowed = {413, 429, 422 if title in worst.INVALID_TITLES else 200}
            yield route.path.replace("{model:path}", "gpt2"), title, build_body, allowed, 2


def build_flags(directory):
    slow = tokenizers.Tokenizer.from_pretrained(BERT)
    repeats = tokenizers.pre_tokenizers.Split(tokenizers.Regex(r"(\w)\1"), "isolated")
    slow.pre_tokenizer = tokenizers.pre_tokenizers.Sequence([repeats, slow.pre_tokenizer])
    slow.save(str(directory / "tokenizer.json"))
    models = {"gpt2": MODELS["gpt2"], "xlmr": MODELS["xlmr"], "slow": directory, "chat": CHAT_MODEL}
    for name, source in worst.TEMPLATES.items():
        (directory / name).write_text(source)
        models[name] = CHAT_MODEL
        yield f"--chat-template={name}={directory / name}"
    yield from (f"--model={name}={source}" for name, source in models.items())
    yield f"--max-memory={LIMIT}"


def _send_case(server, slowest, path, build_body, allowed, copies, is_capped):
    body, media_type = worst.serialize_body(build_body())
    status = Path(f"/proc/{server.process.pid}/status")
    status.with_name("clear_refs").write_text("5")  # The peak starts again from here.
    slowest.value, started = 0.0, time.monotonic()
    with ThreadPoolExecutor(copies) as clients:
        responses = list(
            clients.map(lambda _: _post_body(server, path, body, media_type), range(copies))
        )
    seconds = time.monotonic() - started
    wait_until(lambda: server.read_metric("queue_bytes") == 0)
    peak, health = int(re.search(r"VmHWM:\s*(\d+)", status.read_text())[1]) << 10, slowest.value
    passed = {code for code, _ in responses} <= allowed
    # The cap also counts pages that are never written. Without it, only our own count refuses.
    passed &= is_capped or not any("too little memory" in reason for _, reason in responses)
    passed &= peak < LIMIT and seconds < SECONDS and health < HEALTH_SECONDS
    return passed, (
        f"{[code for code, _ in responses]} in {seconds:.1f} s, {peak >> 20} MiB, "
        f"/health {1000 * health:.0f} ms {max(reason for _, reason in responses) * (not passed)}"
    )


def _post_body(server, path, body, media_type):
    with closing(http.client.HTTPConnection("127.0.0.1", server.port, 2 * SECONDS)) as connection:
        connection.request("POST", path, body, {"content-type": media_type})
        response = connection.getresponse()
        reason = response.read(200).decode() if response.status != 200 else ""
        while response.read(1 << 20):
            pass
        return response.status, reason


def _probe_health(port, slowest):
    """On a new connection each time, as a kubelet probes."""
    while True:
        started = time.monotonic()
        with closing(http.client.HTTPConnection("127.0.0.1", port, 2 * SECONDS)) as connection:
            connection.request("GET", "/health")
            assert connection.getresponse().status == 200
        slowest.value = max(slowest.value, time.monotonic() - started)
        time.sleep(0.02)
