"""Each stage of a request runs once, and what could block the event loop runs on a thread."""

import gzip
import json
import threading
from contextvars import Context, ContextVar
from unittest import mock

import pytest
from starlette.testclient import TestClient

from tokenport import Call, Tokenizer, supervisor, thread_limit
from tokenport_service.app import create_app
from tokenport_service.scheduling.admission import Admission, Reservation
from tokenport_service.settings import Settings
from tokenport_service.wire.json.reader import JsonReader

# Its time is quadratic in the number of tools.
SLOW_TEMPLATE = "{% for a in tools %}{% for b in tools %}{% endfor %}a {% endfor %}"


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    (template := tmp_path_factory.mktemp("chat") / "slow.jinja").write_text(SLOW_TEMPLATE)
    with TestClient(create_app(Settings(device="cpu", chat_template=(str(template),)))) as client:
        yield client


@pytest.fixture
def executors(client, monkeypatch):
    """The executor of each JSON parse and of each library call that tokenizes."""
    recorded = []

    def record_executor(method):
        def run(*arguments):
            pool = threading.current_thread().name.partition("_")[0]
            recorded.append(pool if pool in ("short", "medium", "long") else "loop")
            if (result := method(*arguments)) is None:  # The fast path declined the call.
                recorded.pop()
            return result

        return run

    calls = (Tokenizer, "encode_if_short"), (Call, "encode"), (Call, "count")
    for owner, name in ((JsonReader, "read"), *calls):
        monkeypatch.setattr(owner, name, record_executor(getattr(owner, name)))
    return recorded


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"texts": "a"}, ["loop", "loop"]),
        ({"texts": "a", "max_length": 9}, ["loop", "loop"]),
        ({"texts": "a", "padding": "max_length", "max_length": 300_000}, ["loop", "short"]),
        ({"texts": "a", "padding": "max_length", "max_length": 3_000_000}, ["loop", "medium"]),
        ({"texts": "a", "padding": "max_length", "max_length": 17_000_000}, ["loop", "long"]),
        ({"texts": "a " * 30_000, "return_tokens": True}, ["loop", "loop"]),  # the fast path
        ({"texts": "a " * 30_000, "return_tokens": True, "dtype": "int64"}, ["loop", "short"]),
        ({"texts": "a " * 9000, "text_pairs": [""] * 400}, ["loop", "medium"]),
        ({"texts": "a " * 200_000}, ["short", "short"]),
        ({"texts": "a " * 1_100_000}, ["medium", "medium"]),
    ],
)
@pytest.mark.parametrize("encoding", ["identity", "gzip"])
def test_each_stage_runs_on_the_executor_for_its_cost(
    client, executors, fields, expected, encoding
):
    body = json.dumps(fields).encode()
    content = gzip.compress(body) if encoding == "gzip" else body
    response = client.post("/v1/encode", content=content, headers={"content-encoding": encoding})
    assert (response.status_code, executors) == (200, expected)


def test_reused_reservation_starts_without_the_memory_of_previous_requests(client):
    """Each request reserves over a tenth of the amount from which a reservation is counted."""
    body = {"texts": "a", "padding": "max_length", "max_length": 30_000}
    with mock.patch.object(Reservation, "_commit_memory") as commit_memory:
        statuses = {client.post("/v1/encode", json=body).status_code for _ in range(20)}
    assert statuses == {200} and not commit_memory.called


def test_reservation_takes_only_the_thread_limit_from_its_first_requests_context():
    user, context = ContextVar("user"), Context()
    context.run(user.set, "first")
    context.run(thread_limit.set, 3)
    reservation = context.run(Reservation, Admission(1))
    assert dict(reservation.context) == {supervisor: reservation.supervise_call, thread_limit: 3}


def test_prompt_with_a_higher_cost_than_its_body_is_encoded_in_a_pool(client, executors):
    chat = {"messages": [{"role": "user", "content": "a"}], "tools": [{}]}
    response = client.post(
        "/v1/encode", json=chat | {"padding": "max_length", "max_length": 99_000}
    )
    assert len(response.json()["input_ids"][0]) == 99_000
    assert executors == ["loop", "short"]


@pytest.mark.parametrize(("word_count", "expected"), [(30_000, "loop"), (100_000, "medium")])
def test_mixed_content_is_encoded_once_on_the_executor_for_its_cost(
    client, executors, word_count, expected
):
    """The fast path takes 30,000 words, and only their serialization moves to a pool."""
    body = {"content": ["b", 5, "a " * word_count], "with_pieces": True}
    tokens = client.post("/tokenize", json=body).json()["tokens"]
    assert [token["id"] for token in tokens] == [1038, 5, *[1037] * word_count]
    assert executors == ["loop", "loop", expected]


@pytest.mark.parametrize("path", ["/v1/encode", "/v1/count"])
def test_event_loop_never_waits_for_the_gpu(client, executors, path):
    assert client.post(path, json={"texts": "a", "device": "gpu"}).status_code == 422
    assert executors == ["loop", "short"]


def test_slow_template_moves_from_the_event_loop_to_a_pool(client, executors):
    chat = {"messages": [{"role": "user", "content": "a"}], "tools": [{}] * 3000}
    assert client.post("/v1/count", json=chat).json() == {"counts": [3000]}
    assert executors[0] == "loop" and set(executors[1:]) == {"short"}
