"""The Open Inference Protocol, through the real `tritonclient` and as raw bytes."""

import asyncio
import json

import numpy as np
import pytest
import tritonclient.http as triton
import tritonclient.http.aio as triton_aio
from tritonclient.utils import InferenceServerException

from tests.service.compat.support import MINILM, load_reference, load_short_tricky_texts

LENGTH = "inference-header-content-length"
TEXTS = ["Né ok", "", "A longer text, of more tokens than the others."]
DEFAULT_OUTPUTS = ["input_ids", "attention_mask"]
PER_TOKEN = ["token_type_ids", "special_tokens_mask", "sequence_ids", "word_ids"]


@pytest.fixture
def client(multi_model_server):
    with triton.InferenceServerClient(f"127.0.0.1:{multi_model_server.port}") as triton_client:
        yield triton_client


def make_input(name, texts, binary=True):
    array = np.array(texts, dtype=object)
    return triton.InferInput(name, list(array.shape), "BYTES").set_data_from_numpy(array, binary)


def read_outputs(result):
    return {
        o["name"]: result.as_numpy(o["name"]).tolist() for o in result.get_response()["outputs"]
    }


def test_health_and_metadata_routes_work_with_triton_client(client):
    assert client.is_server_live() and client.is_server_ready()
    assert client.is_model_ready(MINILM) and client.is_model_ready(MINILM, "1")
    assert not client.is_model_ready("other") and not client.is_model_ready(MINILM, "2")
    assert "binary_tensor_data" in client.get_server_metadata()["extensions"]
    assert [m["name"] for m in client.get_model_repository_index()] == [MINILM, "gpt2", "t5"]
    assert client.get_model_config(MINILM)["input"][1]["optional"]
    with pytest.raises(InferenceServerException, match="not served"):
        client.get_model_metadata("other/model")


def test_each_output_in_metadata_can_be_requested_alone(client):
    metadata = client.get_model_metadata(MINILM, "1")
    assert (metadata["name"], len(metadata["outputs"])) == (MINILM, 11)
    for make_tensor_json in metadata["outputs"]:
        requested = [triton.InferRequestedOutput(make_tensor_json["name"])]
        result = client.infer(MINILM, [make_input("texts", TEXTS)], outputs=requested)
        (actual,) = result.get_response()["outputs"]
        assert (actual["name"], actual["datatype"]) == (
            make_tensor_json["name"],
            make_tensor_json["datatype"],
        )
        assert result.as_numpy(actual["name"]).ndim == len(make_tensor_json["shape"])


@pytest.mark.parametrize("binary", [True, False])
def test_defaults_are_padded_int64_with_a_mask(client, multi_model_server, binary):
    texts = load_short_tricky_texts()
    requested = None if binary else [triton.InferRequestedOutput(n, False) for n in DEFAULT_OUTPUTS]
    result = client.infer(MINILM, [make_input("texts", texts, binary)], "1", requested, "r1")
    assert read_outputs(result) == multi_model_server.json(model=MINILM, texts=texts, padding=True)
    assert result.as_numpy("input_ids").dtype == np.int64
    assert result.get_response()["id"] == "r1"


@pytest.mark.parametrize("binary_in", [True, False])
@pytest.mark.parametrize("binary_out", [True, False])
def test_pairs_and_windows_match_native_route(client, multi_model_server, binary_in, binary_out):
    options = {"max_length": 10, "stride": 1, "truncation": "only_second", "dtype": "int32"}
    names = ["input_ids", "offset_mapping", "overflow_to_sample_mapping", *PER_TOKEN]
    result = client.infer(
        MINILM,
        [make_input("text_pairs", [[t] for t in TEXTS], binary_in), make_input("texts", ["Who?"])],
        outputs=[triton.InferRequestedOutput(name, binary_out) for name in names],
        parameters=options,
        priority=1,
        timeout=10**6,
        request_compression_algorithm="gzip",
    )
    enabled = ["offsets_mapping", "overflowing_tokens", *PER_TOKEN]
    options |= {f"return_{name}": True for name in enabled}
    expected = multi_model_server.json(
        model=MINILM, texts="Who?", text_pairs=TEXTS, padding=True, **options
    )
    assert read_outputs(result) == {name: expected[name] for name in names}


def test_unpadded_pretokenized_input_matches_reference(client):
    options = {"padding": False, "return_tokens": True, "is_split_into_words": True}
    words = [["Né", "ok"], ["ferryman", "!"]]
    rows = load_reference(MINILM).encode_batch(words, is_pretokenized=True)
    for binary in (True, False):
        actual = read_outputs(
            client.infer(MINILM, [make_input("texts", words, binary)], parameters=options)
        )
        assert actual["input_ids"] == rows[0].ids + rows[1].ids
        assert actual["row_offsets"] == [0, 4, 9]
        assert [token.decode() for token in actual["tokens"]] == rows[0].tokens + rows[1].tokens


@pytest.mark.parametrize("binary", [True, False])
@pytest.mark.parametrize(("texts", "shape"), [([], (0, 0)), ([""], (1, 0)), (["", ""], (2, 0))])
def test_empty_tensors_retain_shape(client, texts, shape, binary):
    requested = [
        triton.InferRequestedOutput(name, binary) for name in ("input_ids", "offset_mapping")
    ]
    result = client.infer("gpt2", [make_input("texts", texts, binary)], outputs=requested)
    assert result.as_numpy("input_ids").shape == shape
    assert result.as_numpy("offset_mapping").shape == (*shape, 2)


def test_asyncio_client_matches_native_route(multi_model_server):
    async def infer_all(batches):
        async with triton_aio.InferenceServerClient(
            f"127.0.0.1:{multi_model_server.port}"
        ) as client:
            assert await client.is_model_ready(MINILM)
            with pytest.raises(InferenceServerException, match="stride"):
                await client.infer(MINILM, [make_input("texts", TEXTS)], parameters={"stride": -1})
            calls = (client.infer(MINILM, [make_input("texts", texts)]) for texts in batches)
            return await asyncio.gather(*calls)

    batches = [TEXTS, [], TEXTS[:1]]
    for texts, result in zip(batches, asyncio.run(infer_all(batches)), strict=True):
        assert read_outputs(result) == multi_model_server.json(
            model=MINILM, texts=texts, padding=True
        )


def post_infer(server, inputs, binary=b"", length=None, **fields):
    header = json.dumps({"inputs": inputs, **fields}).encode()
    headers = {LENGTH: str(len(header) if length is None else length)}
    return server.client.post("/v2/models/gpt2/infer", content=header + binary, headers=headers)


def make_tensor_json(shape=(2,), size=None, **fields):
    content = {"data": ["a", "b"]} if size is None else {"parameters": {"binary_data_size": size}}
    return {"name": "texts", "datatype": "BYTES", "shape": shape, **content, **fields}


def test_json_and_binary_outputs_can_be_combined(multi_model_server):
    requested = [{"name": "tokens", "parameters": {"binary_data": False}}, {"name": "input_ids"}]
    parameters = {"binary_data_output": True, "triton_any": 1, "return_tokens": False}
    nested = make_tensor_json((2, 1), data=[["a"], ["b"]])
    response = post_infer(multi_model_server, [nested], outputs=requested, parameters=parameters)
    size = int(response.headers[LENGTH])
    assert json.loads(response.content[:size])["outputs"][0]["data"] == ["a", "b"]
    assert (size % 8, np.frombuffer(response.content[size:], "<i8").tolist()) == (0, [64, 65])
    json_response = post_infer(multi_model_server, [make_tensor_json()])
    assert LENGTH not in json_response.headers
    assert json_response.json()["outputs"][0]["data"] == [64, 65]


def test_body_without_header_is_one_text(multi_model_server):
    response = multi_model_server.client.post(
        "/v2/models/gpt2/infer", content=b"a", headers={LENGTH: "0"}
    )
    assert np.frombuffer(response.content[int(response.headers[LENGTH]) :], "<i8").tolist() == [
        64,
        1,
    ]


AB = b"\1\0\0\0a\1\0\0\0b"


@pytest.mark.parametrize(
    ("inputs", "fields", "cause"),
    [
        ([make_tensor_json(size=10)], {"binary": AB[:-1]}, "only 9 bytes left"),
        ([make_tensor_json(size=10)], {"binary": AB + b"c"}, "belong to no input"),
        ([make_tensor_json(size=10)], {"binary": AB, "length": -1}, "Content-Length"),
        ([make_tensor_json(size=10)], {"binary": AB, "length": 999}, "Content-Length"),
        ([make_tensor_json(size=10)], {"binary": b"\xff" * 10}, "not 2 prefixed"),
        ([make_tensor_json((1,), 10)], {"binary": AB}, "not 1 prefixed"),
        ([make_tensor_json((40,), 210)], {"binary": AB * 21}, "not 40 prefixed"),
        ([make_tensor_json((40,), 200)], {"binary": AB * 19 + AB[:-1] + b"\xff"}, "texts[39]"),
        ([make_tensor_json((3,), 10)], {"binary": AB}, "not 3 prefixed"),
        ([make_tensor_json(size=10)], {"binary": AB[:-1] + b"\xff"}, "texts[1]"),
        ([make_tensor_json((1,), 5)], {"binary": b"\1\0\0\0\xff"}, "texts[0]"),
        ([make_tensor_json(size=10, data=["a", "b"])], {"binary": AB}, "either data"),
        ([make_tensor_json(size=-1)], {}, "binary_data_size"),
        ([make_tensor_json((3,))], {}, "do not fill"),
        ([make_tensor_json((2, 2))], {}, "shape"),
        ([make_tensor_json((-1,))], {}, "shape"),
        ([make_tensor_json(data=["a", 1])], {}, "texts[1]"),
        ([make_tensor_json(datatype="INT64")], {}, "datatype"),
        ([make_tensor_json(name="text")], {}, "'texts' or 'text_pairs'"),
        ([make_tensor_json(name="text_pairs")], {}, "texts is required"),
        ([make_tensor_json(), make_tensor_json()], {}, "twice"),
        ([], {}, "inputs"),
        ([make_tensor_json()], {"outputs": [{"name": "ids"}]}, "not one of input_ids"),
        ([make_tensor_json()], {"parameters": {"max_lenght": 3}}, "max_lenght"),
        ([make_tensor_json()], {"parameters": {"texts": "a"}}, "texts"),
        ([make_tensor_json()], {"parameters": {"self": 1}}, "self"),
        ([make_tensor_json()], {"parameters": {"binary_data_output": 1}}, "binary_data_output"),
        (
            [make_tensor_json()],
            {"parameters": {"padding": True}, "outputs": [{"name": "row_offsets"}]},
            "with padding",
        ),
    ],
)
def test_invalid_request_returns_400_with_cause(multi_model_server, inputs, fields, cause):
    response = post_infer(multi_model_server, inputs, **fields)
    assert response.status_code == 400
    assert cause in response.json()["error"]
