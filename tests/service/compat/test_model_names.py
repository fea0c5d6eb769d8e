"""Aliases, the fallback model and model cards, on every route and through the vendors' SDKs."""

import json

import anthropic
import openai
import pytest

from tests.service.compat.support import GPT2, SMOL, make_message
from tests.service.server_process import ServerProcess, wait_until
from tokenport import LimitError, LoadError
from tokenport_service.app import ROUTES
from tokenport_service.errors import NotFoundError, to_failure
from tokenport_service.http.route import Request
from tokenport_service.models import Models, read_models
from tokenport_service.routes.compat.render import parse_responses
from tokenport_service.settings import Settings

ALIAS, ADAPTER = "team/chat", 'adapters/lora "6fa65be7"\r\x1b[0m'
ENCODED_NAMES = {ALIAS: ALIAS, ADAPTER: "adapters/lora%20%226fa65be7%22%0D%1B%5B0m"}
MESSAGES = [make_message("user", "Which ferry leaves first?")]


@pytest.fixture(scope="module")
def server():
    """The fallback model is not the first, and an alias has the name of SGLang's placeholder."""
    models = f"--model=gpt2={GPT2}", f"--model={SMOL}", f"--fallback-model={SMOL}"
    aliases = f"--alias={ALIAS}={SMOL}", "--alias=default=gpt2"
    with ServerProcess(*models, *aliases, "--access-log") as running:
        yield running


def post_example(server, route, example, name):
    """Returns the response without `request_id`, and with `name` replaced by a placeholder."""
    path = route.path.replace("{model:path}", ENCODED_NAMES.get(name, name or ""))
    document = server.json(path, **example, **({"model": name} if path == route.path else {}))
    for item in document if isinstance(document, list) else [document]:
        if isinstance(item, dict):
            item.pop("request_id", None)
    return json.dumps(document).replace(json.dumps(name or SMOL), "NAME")


@pytest.mark.parametrize("route", ROUTES, ids=lambda route: route.path)
def test_alias_unknown_name_and_no_name_give_the_response_of_the_model(server, route):
    names = [ALIAS, ADAPTER] if "{" in route.path else [ALIAS, ADAPTER, None]
    for example in route.examples.values():
        expected = post_example(server, route, example, SMOL)
        assert [post_example(server, route, example, n) for n in names] == [expected] * len(names)


@pytest.mark.parametrize("name", [ALIAS, ADAPTER])
def test_get_routes_accept_an_alias_and_an_unknown_name(server, name):
    get, encoded = server.client.get, ENCODED_NAMES[name]
    for path in ("/info", "/tokenizer_info"):
        expected = get(f"{path}?model={SMOL}").json()
        assert get(f"{path}?model={encoded}").json() == get(path).json() == expected
    for suffix in ("", "/ready", "/config", "/versions/1/ready"):
        assert get(f"/v2/models/{encoded}{suffix}").json()["name"] == name
    card = get(f"/v1/models/{SMOL}").json() | {"id": name, "display_name": name, "parent": SMOL}
    assert get(f"/v1/models/{encoded}").json() == card


def test_alias_takes_precedence_over_the_fallback_model(server):
    assert server.json("/tokenize", model="default", prompt="The sea")["tokens"] == [464, 5417]
    assert server.json("/tokenize?model=default", content="The sea")["tokens"] == [464, 5417]


def test_model_lists_have_aliases(server):
    cards = server.client.get("/v1/models").json()["data"]
    expected = {"gpt2": None, SMOL: None, ALIAS: SMOL, "default": "gpt2"}
    assert {card["id"]: card["parent"] for card in cards} == expected
    assert [entry["name"] for entry in server.json("/v2/repository/index")] == list(expected)


def test_unknown_name_is_in_no_metric_or_log(server):
    before = server.read_metric("requests_total", model=SMOL)
    headers, path = {"x-request-id": "marker"}, f"/v2/models/{ENCODED_NAMES[ADAPTER]}/infer"
    assert server.post(path).status_code == 400
    server.client.post("/v1/encode", json={"model": ADAPTER, "texts": "a"}, headers=headers)
    assert server.read_metric("requests_total", model=SMOL) == before + 2
    wait_until(lambda: "marker" in server.log)
    assert "6fa65be7" not in server.log + server.client.get("/metrics").text


@pytest.mark.parametrize(("name", "status"), [("a" * 1024, 200), ("a" * 1025, 404), (5, 422)])
def test_fallback_model_requires_a_short_string(server, name, status):
    assert server.post("/v1/encode", model=name, texts="a").status_code == status


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"alias": ("a",)}, "--alias: a must be NAME=MODEL"),
        ({"alias": ("=one",)}, "--alias: =one must be NAME=MODEL"),
        ({"alias": ("a=three",)}, "MODEL one of: one, two"),
        ({"alias": ("two=one",)}, "--alias: two is already a name of the model two"),
        ({"alias": ("a=one", "a=two")}, "--alias: a is already a name of the model one"),
        ({"fallback_model": "three"}, "--fallback-model: three is not one of: one, two"),
    ],
)
def test_invalid_names_are_rejected_before_a_model_is_read(flags, message):
    with pytest.raises(LoadError, match=message):
        read_models(Settings(model=("one=./missing", "two=./missing"), **flags))


@pytest.mark.parametrize(
    ("api", "body"),
    [
        ("chat/completions", {"messages": MESSAGES}),
        ("chat/completions", {"messages": MESSAGES, "truncate_prompt_tokens": 5}),
        ("responses", {"input": "a b " * 5000, "instructions": "Be brief.", "truncation": "auto"}),
    ],
)
def test_input_tokens_is_the_length_of_the_rendered_prompt(smol_server, api, body):
    count = len(smol_server.json(f"/v1/{api}/render", **body)["token_ids"])
    expected = {"object": "response.input_tokens", "input_tokens": count}
    assert smol_server.json(f"/v1/{api}/input_tokens", **body) == expected


@pytest.mark.parametrize("suffix", ["render", "input_tokens"])
@pytest.mark.parametrize(
    ("body", "field"),
    [
        ({"conversation": "conv_1"}, "conversation"),
        ({"conversation": {"id": "conv_1"}}, "conversation"),
        ({"previous_response_id": "resp_1"}, "previous_response_id"),
    ],
)
def test_stored_responses_are_rejected(smol_server, suffix, body, field):
    error = smol_server.post(f"/v1/responses/{suffix}", input="a", **body).json()
    assert (error["code"], error["param"]) == (400, field)


def test_limit_error_on_responses_route_names_input():
    request = Request(settings := Settings(), Models({}, settings), {}, b"")
    request.body = b'{"input": "a", "model": "unknown"}'
    with pytest.raises(NotFoundError):
        parse_responses(request)
    response = request.build_error(to_failure(LimitError("is too long", "messages")))
    error = json.loads(b"".join(response.buffers))
    assert (error["param"], error["message"]) == ("input", "input: is too long")


SDK_OPTIONS = {"api_key": "unused", "max_retries": 0, "_strict_response_validation": True}


def test_openai_sdk_counts_tokens_and_reads_models(server, smol_server):
    expected = server.json("/v1/count", messages=MESSAGES)["counts"]
    with openai.OpenAI(base_url=f"{server.url}/v1", **SDK_OPTIONS) as client:
        count = client.responses.input_tokens.count(model=ALIAS, input=MESSAGES)
        assert [count.input_tokens] == expected
        assert [model.id for model in client.models.list()] == ["gpt2", SMOL, ALIAS, "default"]
        assert client.models.retrieve(SMOL).id == SMOL
        with pytest.raises(openai.NotFoundError, match="is not served"):
            client.with_options(base_url=f"{smol_server.url}/v1").models.retrieve(ALIAS)


def test_anthropic_sdk_counts_tokens_and_reads_models(server, smol_server):
    expected = server.json("/v1/count", messages=MESSAGES)["counts"]
    with anthropic.Anthropic(base_url=server.url, **SDK_OPTIONS) as client:
        count = client.messages.count_tokens(model=ALIAS, messages=MESSAGES)
        assert [count.input_tokens] == expected
        assert [model.id for model in client.models.list()] == ["gpt2", SMOL, ALIAS, "default"]
        assert client.models.retrieve(SMOL).display_name == SMOL
        with pytest.raises(anthropic.NotFoundError, match="is not served"):
            client.with_options(base_url=smol_server.url).models.retrieve(ALIAS)
