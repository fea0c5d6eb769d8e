"""Mixed requests over text that never repeats, and the expected result to each."""

import random
from itertools import pairwise

import orjson
import safetensors.numpy
import tokenizers

from bench.harness import corpora
from tests.service.server_process import BERT, GPT2, SAFETENSORS, build_binary_request

MODELS = {"bert": BERT, "gpt2": GPT2, "xlmr": "FacebookAI/xlm-roberta-base"}
MODEL_FLAGS = [f"--model={alias}={source}" for alias, source in MODELS.items()]
REQUEST_TYPES = {
    "query": 560,
    "padded": 100,
    "pair": 100,
    "windows": 40,
    "binary": 50,
    "count": 70,
    "decode": 50,
    "invalid": 29,
    "document": 1,
}
WINDOWS = {"max_length": 32, "stride": 8, "return_overflowing_tokens": True}


class Traffic:
    def __init__(self, directory):
        self._rng = random.Random(0)
        self._corpora = [" ".join(corpora.load_corpus(name, directory)) for name in corpora.NAMES]
        self._references = {a: tokenizers.Tokenizer.from_pretrained(s) for a, s in MODELS.items()}
        self._request_types = [
            request_type for request_type, weight in REQUEST_TYPES.items() for _ in range(weight)
        ]

    def draw_text(self, length):
        """A random slice of a corpus, and a word that has never been seen."""
        corpus = self._rng.choice(self._corpora)
        corpus *= 1 + 2 * length // len(corpus)
        start = self._rng.randrange(len(corpus) - length)
        return f"{corpus[start : start + length]} {self._rng.getrandbits(40):x}"

    def draw_request(self):
        """The type and fields of a request."""
        request_type = self._rng.choice(self._request_types)
        match request_type:
            case "padded":
                texts = [self.draw_text(300) for _ in range(4)]
                fields = {"texts": texts, "max_length": 64, "padding": True}
            case "pair":
                fields = {
                    "texts": [self.draw_text(40)],
                    "text_pairs": [self.draw_text(400)],
                    "max_length": 64,
                }
            case "windows":
                fields = {"texts": [self.draw_text(600)], "return_offsets_mapping": True, **WINDOWS}
            case "decode":
                fields = {"ids": [self._rng.choices(range(30_000), k=20)]}
            case "invalid":
                fields = {"texts": [self.draw_text(60)], "max_length": -self._rng.getrandbits(30)}
            case "document":
                fields = {"texts": [self.draw_text(self._rng.choice([20_000, 200_000]))]}
            case _:
                fields = {"texts": [self.draw_text(60)]}
        return request_type, {"model": self._rng.choice(list(MODELS)), **fields}

    @staticmethod
    def serialize_request(request_type, fields):
        if request_type == "binary":
            headers = f"Content-Type: {SAFETENSORS}\r\nAccept: {SAFETENSORS}\r\n"
            return "/v1/encode", build_binary_request(**fields), headers
        return (
            f"/v1/{request_type if request_type in ('count', 'decode') else 'encode'}",
            orjson.dumps(fields),
        )

    def is_correct(self, request_type, fields, content):
        reference = self._references[fields["model"]]
        if request_type == "decode":
            return orjson.loads(content)["texts"] == reference.decode_batch(fields["ids"])
        reference.no_truncation()
        if "max_length" in fields:
            reference.enable_truncation(fields["max_length"], stride=fields.get("stride", 0))
        pair = fields.get("text_pairs", [None])[0]
        rows = [reference.encode(text, pair) for text in fields["texts"]]
        if request_type == "windows":
            rows += rows[0].overflowing
        if request_type == "count":
            return orjson.loads(content)["counts"] == [len(row) for row in rows]
        return _parse_rows(request_type, content) == [row.ids for row in rows]


def _parse_rows(request_type, content):
    if request_type == "binary":
        tensors = safetensors.numpy.load(content)
        return [tensors["input_ids"][a:b].tolist() for a, b in pairwise(tensors["row_offsets"])]
    response = orjson.loads(content)
    rows = zip(response["input_ids"], response["attention_mask"], strict=True)
    return [ids[: sum(mask)] for ids, mask in rows]
