"""Seeded mutations of valid requests, for the JSON and safetensors parsers."""

import json
import random
from collections import Counter

from tests.service.server_process import SAFETENSORS, build_binary_request

FRAGMENTS = [
    "a",
    " ",
    "é",
    "e\u0301",
    "日本",
    "😀",
    "\x00",
    "\ufdfa",
    "[SEP]",
    "<|endoftext|>",
    "'s",
    "\n",
]
NUMBERS = [-(2**63), -1, 0, 1, 2, 7, 8, 9, 64, 2**31 - 1, 2**31, 2**32, 2**63 - 1]
VALUES = [*NUMBERS, 2**64, 0.5, None, True, "", "U8", "I64", "F32", "{", "[]", [], [0], [0, 0], {}]
OPTIONS = {
    "max_length": [1, 3, 4, 16],
    "stride": [0, 1, 5],
    "padding": [True, "max_length"],
    "truncation": [True, False, "only_first", "only_second"],
    "truncation_side": ["left"],
    "offset_unit": ["byte", "utf16"],
    "dtype": ["int64"],
    "prompt": ["", "é: "],
    "is_split_into_words": [True, False],
    "return_overflowing_tokens": [True],
    "return_offsets_mapping": [True],
    "return_word_ids": [True],
    "return_tokens": [True],
}


def fuzz_requests(server, model, cases, seed=0):
    """Counts the statuses. Raises at the first failure, with the body that caused it."""
    rng, statuses = random.Random(seed), Counter()
    for _ in range(cases):
        headers = {"accept": rng.choice([SAFETENSORS, "*/*"])}
        if rng.random() < 0.25:
            body = mutate_json(rng, make_valid_json(rng, model, padding_length=5000))
        else:
            headers["content-type"] = SAFETENSORS
            body = build_binary_request(**_make_valid_fields(rng, model))
            if rng.random() < 0.85:
                body = rng.choice([_mutate_header, _mutate_offset, _mutate_bytes])(rng, body)
        path = rng.choice(["/v1/encode", "/v1/encode", "/v1/count"])
        status = server.client.post(path, content=body, headers=headers).status_code
        assert status < 500, (path, body, server.log[-2000:])
        statuses[status] += 1
    return statuses


def make_valid_json(rng, model, padding_length=0):
    """`padding_length` characters are prepended to the first text, to reach the field parser."""
    fields = _make_valid_fields(rng, model)
    fields["texts"][:1] = ["a" * padding_length + text for text in fields["texts"][:1]]
    members = [member for member in fields.items() if member[1] is not None]
    rng.shuffle(members)
    return json.dumps(dict(members), ensure_ascii=rng.random() < 0.5).encode()


def mutate_json(rng, body):
    position = len(body) - rng.randrange(min(len(body), 600))
    added = rng.choice([b"", rng.randbytes(1), bytes([rng.choice(b'"\\[],:{} ud0')])])
    return body[:position] + added + body[position + rng.choice([0, 1, 1, len(body)]) :]


def _make_valid_fields(rng, model):
    def make_texts(row_count):
        return [
            "".join(rng.choices(FRAGMENTS, k=rng.choice([0, 1, 5, 80]))) for _ in range(row_count)
        ]

    row_count = rng.randrange(5)
    options = {name: rng.choice(values) for name, values in OPTIONS.items() if rng.random() < 0.2}
    pairs = make_texts(row_count) if rng.random() < 0.3 else None
    return {"model": model, "texts": make_texts(row_count), "text_pairs": pairs, **options}


def _parse_header(body):
    end = 8 + int.from_bytes(body[:8], "little")
    return json.loads(body[8:end]), end


def _mutate_header(rng, body):
    header, end = _parse_header(body)
    node, key = header, rng.choice(sorted(header))
    while isinstance(node[key], (dict, list)) and rng.random() < 0.8:
        node = node[key]
        key = rng.choice(sorted(node) if isinstance(node, dict) else range(len(node)))
    if rng.random() < 0.2:
        del node[key]
    else:
        node[key] = rng.choice(VALUES)
    text = json.dumps(header).encode()  # unpadded, so the tensors lose their alignment too
    return len(text).to_bytes(8, "little") + text + body[end:]


def _mutate_offset(rng, body):
    header, end = _parse_header(body)
    position = end + rng.randrange(*header["texts_offsets"]["data_offsets"], 8)
    adjacent = int.from_bytes(body[position : position + 8], "little") + rng.choice([-1, 1])
    number = rng.choice([adjacent, rng.choice(NUMBERS)])
    return body[:position] + number.to_bytes(8, "little", signed=True) + body[position + 8 :]


def _mutate_bytes(rng, body):
    position = rng.choice(
        [rng.randrange(8), rng.randrange(len(body)), len(body) - rng.randint(1, 8)]
    )
    removed, added = rng.choice([(1, 1), (1, 1), (1, 1), (1, 0), (0, 1), (len(body), 0)])
    return body[:position] + rng.randbytes(added) + body[position + removed :]
