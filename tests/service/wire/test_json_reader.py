"""`JsonReader` matches orjson for any slice size, with or without field parsers."""

import json
import random

import numpy as np
import orjson
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.service.fuzzing import make_valid_json, mutate_json
from tokenport import LimitError, TokenportError
from tokenport_service.wire.json import reader as json_reader
from tokenport_service.wire.json.parsers import ParsedIds, ParsedTexts, parse_ids, parse_texts

pytestmark = pytest.mark.bounds
seeded = settings(derandomize=True, deadline=None, database=None)
FIELD_PARSERS = {"texts": parse_texts, "text_pairs": parse_texts, "ids": parse_ids}


def to_python(value):
    if type(value) is ParsedTexts:
        texts = [value.texts[index] for index in range(len(value.texts))]
        return texts if value.is_list else texts[0]
    if type(value) is ParsedIds:
        rows = np.split(value.rows["input_ids"], value.rows["row_offsets"][1:-1])
        return [row.tolist() for row in rows] if value.is_nested else rows[0].tolist()
    return value


def read(body, slice_bytes=1 << 20, max_texts=1000):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_reader, "KERNEL_THRESHOLD_BYTES", 0)
        patch.setattr(json_reader, "SLICE_BYTES", slice_bytes)
        return json_reader.JsonReader(max_texts).read(body, field_parsers=FIELD_PARSERS)


def assert_matches_orjson(body, slice_bytes=1 << 20):
    """Returns the number of fields that a field parser handled."""
    try:
        expected = orjson.loads(body.removeprefix(b"\xef\xbb\xbf"))
    except orjson.JSONDecodeError:
        expected = None
    try:
        fields = read(body, slice_bytes)
    except TokenportError:
        assert type(expected) is not dict, body
        return 0
    if expected is None:
        assert b"NaN" in body or b"Infinity" in body, body
    else:
        actual = {name: to_python(value) for name, value in fields.items()}
        assert actual == expected or actual == json.loads(body), body  # orjson rounds huge integers
    return sum(type(value) in (ParsedTexts, ParsedIds) for value in fields.values())


STRINGS = st.text() | st.lists(st.text(), min_size=1)
IDS = st.lists(st.integers(0, 10**9 - 1), min_size=1)
JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text(max_size=9) | st.floats(-9, 9),
    lambda inner: st.lists(inner) | st.dictionaries(st.text(max_size=3), inner),
    max_leaves=20,
)


@seeded
@given(
    STRINGS,
    STRINGS,
    IDS | st.lists(IDS | st.just([]), min_size=1),
    st.booleans(),
    st.sampled_from([None, 100, "\t"]),
)
def test_texts_and_ids_use_field_parsers(texts, pairs, ids, ensure_ascii, indent):
    fields = {"model": "a/b", "x": [{}], "texts": texts, "n": 8, "text_pairs": pairs, "ids": ids}
    assert (
        assert_matches_orjson(json.dumps(fields, ensure_ascii=ensure_ascii, indent=indent).encode())
        == 3
    )


@seeded
@given(st.dictionaries(st.text(max_size=3), JSON_VALUES), st.integers(24, 90))
def test_any_document_parses_in_small_slices(document, slice_bytes):
    assert (
        read(json.dumps(document, indent=slice_bytes % 2 or None).encode(), slice_bytes) == document
    )


@pytest.mark.parametrize("ensure_ascii", [False, True])
def test_every_code_point_matches_orjson(ensure_ascii):
    text = "".join(chr(code) for code in range(0x110000) if not 0xD800 <= code < 0xE000)
    body = json.dumps({"texts": text, "other": text}, ensure_ascii=ensure_ascii).encode()
    assert assert_matches_orjson(body) == 1


def test_invalid_characters_and_escapes_match_orjson():
    boundary_bytes = [0x22, 0x7F, 0x80, 0x8F, 0x90, 0x9F, 0xA0, 0xBF, 0xC0]
    tails = [bytes([a, b, c]) for a in boundary_bytes for b in (0x41, 0x80) for c in (0x41, 0x80)]
    fragments = [bytes([lead]) + tail for lead in range(256) for tail in tails]
    fragments += [b"\\%c0041" % byte for byte in range(256)]
    fragments += [b"\\u00%c1" % byte for byte in range(256)]
    units = [b"", rb"\ud7ff", rb"\uD800", rb"\udbff", rb"\uDC00", rb"\udfff", rb"\ue000", rb"\n"]
    fragments += [first + second for first in units for second in units]
    parsed_count = sum(
        assert_matches_orjson(b'{"texts": "abc%b and so on"}' % fragment) for fragment in fragments
    )
    assert 0 < parsed_count < len(fragments)


@pytest.mark.parametrize(
    "body",
    [
        b'{"texts": ["a"], "texts": ["b"]}',
        b'{"texts": ["a"], "x": [], "t\\u0065xts": "b"}',
        b'{"texts": ["a"], "x": [], "texts": 0}',
        b'{"texts": ["a"], ' + b'"x": 1, ' * 99 + b'"texts": []}',
        b'{"x": {"texts": ["a"]}}',
        *(b'{"texts": %b}' % value for value in (b'["a", 1]', b'["a",]', b'["a"]0', b'"a",')),
        *(b'{"ids": %b}' % value for value in (b"[01]", b"[1,]", b"[[1],]", b"[[1],2]", b"[1e3]")),
        *(b'{"ids": %b}' % value for value in (b"[-1]", b"[1234567890]", b"[[]]", b"[[1]", b"[ ]")),
        b', "texts": ["a"]}',
        b'{"x": [1,,2]}',
        b'{"x": [1}, "y": 2]}',
        b'{"x": 1} 2',
        b"\xef\xbb\xbf {}",
    ],
)
def test_edge_cases_match_orjson(body):
    for slice_bytes in (8, 1 << 20):
        assert_matches_orjson(body, slice_bytes)


def test_mutated_bodies_match_orjson():
    rng, ids = random.Random(0), b'{"ids": [[1, 20], [], [300]], "x": [{"y": [1.5, null]}, "z"]}'
    bodies = (mutate_json(rng, rng.choice([make_valid_json(rng, "a"), ids])) for _ in range(10_000))
    parsed_count = sum(
        bool(assert_matches_orjson(body, rng.choice([30, 1 << 20]))) for body in bodies
    )
    assert 0 < parsed_count < 10_000


def test_big_integers_and_infinity_are_preserved():
    body = b'{"tool": {"most": 18446744073709551616}, "ignored": -Infinity}'
    expected = {"tool": {"most": 2**64}, "ignored": -np.inf}
    assert read(body) == json_reader.JsonReader(1).read(body) == expected
    for shift in range(20):
        shifted = b" " * shift + b'{"a": {"b": -9223372036854775809}}'
        assert json_reader.JsonReader(1).read(shifted) == {"a": {"b": -(2**63) - 1}}
    with pytest.raises(TokenportError, match="not JSON"):
        read(b'{"x": [NaN, "\\ud800"]}')


def test_too_many_values_are_rejected():
    with pytest.raises(LimitError, match="values"):
        read(b'{"x": [%b0]}' % (b"0," * 1_100_000))


def test_empty_list_is_parsed_as_list():
    assert read(b'{"ids": [], "texts": []}') == {"ids": [], "texts": []}


@pytest.mark.parametrize("widest_char", "aÿĀ\uffff🦀")
def test_string_longer_than_slice_is_decoded(widest_char):
    text = "a" * ((1 << 20) - 1) + widest_char * 9
    assert read(json.dumps({"x": text}, ensure_ascii=False).encode()) == {"x": text}


@pytest.mark.parametrize("number", [b"1", b"1" * 30, b"NaN"])
@pytest.mark.parametrize("padding_bytes", [0, 1 << 19])
def test_nesting_limit_is_1024_levels_for_every_parser(number, padding_bytes):
    def read_nested(depth):
        value = b"[" * (depth - 2) + number + b"]" * (depth - 2)
        body = b'{"a": {"b": %b}}' % value + b" " * padding_bytes
        return json_reader.JsonReader(1000).read(body)

    assert list(read_nested(1024)) == ["a"]
    for depth in (1025, 100_000):
        with pytest.raises(TokenportError, match="nested over 1024 levels"):
            read_nested(depth)
