"""Compares the wire format kernels with Python implementations."""

import json

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from tokenport import LimitError, Texts
from tokenport_service.wire.json.records import TemplateTokens, dump_tei_tokens
from tokenport_service.wire.prefixed_strings import unpack_strings

pytestmark = pytest.mark.bounds
seeded = settings(derandomize=True, deadline=None, database=None, max_examples=200)
TOKEN_IDS = st.integers(0, 40) | st.just(2**31 - 1)


@seeded
@given(st.lists(st.binary(max_size=300), max_size=5), st.binary(max_size=8), st.integers(0, 6))
def test_unpack_strings_accepts_exactly_valid_packings(strings, suffix, count):
    def pack(items):
        return b"".join(len(item).to_bytes(4, "little") + item for item in items)

    def unpack(packed, count):
        unpacked = unpack_strings(memoryview(packed), count)
        return unpacked and [bytes(item) for item in np.split(unpacked[0], unpacked[1])[1:-1]]

    assert unpack(pack(strings), len(strings)) == strings
    corrupted = pack(strings)[: count * 40] + suffix
    if (items := unpack(corrupted, count)) is not None:
        assert (len(items), pack(items)) == (count, corrupted)


@seeded
@given(st.text(max_size=12), st.lists(st.tuples(TOKEN_IDS, st.integers(0, 40), st.integers(0, 40))))
@example("\0" * 12, [(2**31 - 1, 0, 12)] * 50)
def test_any_span_produces_json_with_complete_characters(text, tokens):
    table = np.array([(5, 0, 0), *tokens], np.int32)
    batch = {
        "input_ids": table[:, 0].copy(),
        "offset_mapping": table[:, 1:].copy(),
        "special_tokens_mask": np.array([1] + [0] * len(tokens), np.int32),
        "row_offsets": np.array([0, 0, len(table)]),
    }
    json_objects = Texts.from_strings(['"four"', '"five"'])
    template = TemplateTokens(np.array([4, 5]), json_objects.data, json_objects.offsets)
    char_indexes = [index for index, char in enumerate(text) for _ in char.encode()]
    expected = [
        {
            "id": token_id,
            "text": "".join(text[index] for index in sorted(set(char_indexes[start:stop]))),
            "special": False,
            "start": start,
            "stop": stop,
        }
        for token_id, start, stop in tokens
    ]
    output = dump_tei_tokens(batch, Texts.from_strings(["é", text]), template, 1 << 30)
    assert json.loads(str(output, "utf-8")) == [[], ["five", *expected]]


def test_long_repeated_span_is_rejected_before_writing():
    spans = np.tile(np.array([0, 1_000_000], np.int32), (1_000_000, 1))
    batch = {"input_ids": spans[:, 0].copy(), "offset_mapping": spans, "row_offsets": None}
    with pytest.raises(LimitError):
        dump_tei_tokens(batch, Texts.from_strings(["a" * 1_000_000]), None, 1 << 30)
