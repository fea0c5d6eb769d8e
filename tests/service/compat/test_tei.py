"""The routes of text-embeddings-inference."""

import pytest

from tests.service.compat.support import MINILM, load_reference, load_short_tricky_texts


def test_tokens_have_byte_offsets_and_original_text(multi_model_server):
    assert multi_model_server.json("/tokenize", model=MINILM, inputs="Né ok", truncate=True) == [
        [
            {"id": 101, "text": "[CLS]", "special": True, "start": None, "stop": None},
            {"id": 11265, "text": "Né", "special": False, "start": 0, "stop": 3},
            {"id": 7929, "text": "ok", "special": False, "start": 4, "stop": 6},
            {"id": 102, "text": "[SEP]", "special": True, "start": None, "stop": None},
        ]
    ]


@pytest.mark.parametrize("model", [MINILM, "gpt2"])
@pytest.mark.parametrize("adds_special_tokens", [True, False])
def test_tricky_texts_match_reference(multi_model_server, model, adds_special_tokens):
    texts = [*filter(None, load_short_tricky_texts()), "word " * 1000]
    rows = multi_model_server.json(
        "/tokenize", model=model, inputs=texts, add_special_tokens=adds_special_tokens
    )
    for text, row in zip(texts, rows, strict=True):
        encoding = load_reference(model).encode(text, add_special_tokens=adds_special_tokens)
        assert [token["id"] for token in row] == encoding.ids
        assert [token["special"] for token in row] == encoding.special_tokens_mask
        for token, (start, end) in zip(row, encoding.offsets, strict=True):
            if not token["special"]:
                assert token["text"] == text[start:end]
                assert token["start"] == len(text[:start].encode())
                assert token["stop"] == len(text[:end].encode())


def test_decode_always_returns_list(multi_model_server):
    def decode(**body):
        return multi_model_server.json("/decode", model=MINILM, **body)

    assert decode(ids=[101, 7929, 102]) == ["ok"]
    assert decode(ids=[[101, 7929], [102]], skip_special_tokens=False) == ["[CLS] ok", "[SEP]"]


def test_info_describes_first_or_requested_model(multi_model_server):
    info = multi_model_server.client.get("/info").json()
    assert (info["model_id"], info["max_input_length"]) == (MINILM, 256)
    assert info["model_type"].keys() == {"embedding"}
    assert multi_model_server.client.get("/info?model=gpt2").json()["max_input_length"] == 1024
    assert multi_model_server.client.get("/ping").status_code == 200


@pytest.mark.parametrize(
    ("path", "body", "status", "error_type"),
    [
        ("/tokenize", {"inputs": []}, 400, "Empty"),
        ("/tokenize", {"inputs": ["a", ""]}, 400, "Empty"),
        ("/tokenize", {"inputs": [["a", "b"]]}, 422, "Validation"),
        ("/tokenize", {"inputs": "a", "prompt_name": "query"}, 422, "Validation"),
        ("/decode", {"ids": []}, 400, "Empty"),
        ("/decode", {"ids": [[1], []]}, 400, "Empty"),
        ("/decode", {"ids": [99999]}, 422, "Validation"),
    ],
)
def test_errors_have_tei_status_and_type(smol_server, path, body, status, error_type):
    response = smol_server.post(path, **body)
    assert (response.status_code, response.json()["error_type"]) == (status, error_type)
    assert response.json()["error"].startswith(tuple(body))
