import random
import sys
from contextvars import copy_context
from dataclasses import replace
from itertools import accumulate, product

import numpy as np
import pytest
import tokenizers
from tokenizers import decoders, models

from tests.support.data import MODELS, get_model_source, load_tricky_texts
from tests.support.decoders import (
    IN_KERNEL,
    IN_REFERENCE,
    TOKEN_STRINGS,
    get_bytewise_ids,
    make_small_reference,
)
from tests.support.loading import load_shared_model
from tokenport import InvalidRequestError, LimitError, Resources, Tokenizer, supervisor
from tokenport.compiler.models.byte_level import BYTE_TO_CHAR
from tokenport.decoding.decoder import Decoder
from tokenport.loading.model import load_model
from tokenport.reference.tokenizer import Reference
from tokenport.runtime.threads import SINGLE_THREAD


def make_decoder(reference, **limits):
    return Decoder(load_model(reference), Resources(**limits), SINGLE_THREAD)


def assert_decodes_like(reference, rows):
    decoder = make_decoder(reference)
    for skip in (True, False):
        assert decoder.decode(rows, skip) == [reference.decode(row, skip) for row in rows]


def make_random_rows(ids, count):
    rng = random.Random(0)
    return [rng.choices(ids, k=rng.randrange(7)) for _ in range(count)]


@pytest.mark.bounds
@pytest.mark.parametrize("name", IN_KERNEL | IN_REFERENCE)
@pytest.mark.parametrize("extra", [[], [""]], ids=["plain", "with an empty token"])
def test_random_ids_decode_as_in_the_reference(name, extra):
    reference = make_small_reference((IN_KERNEL | IN_REFERENCE)[name], TOKEN_STRINGS + extra)
    ids = reference.get_vocab()
    bytewise = get_bytewise_ids(reference) + [ids[token] for token in extra]
    assert_decodes_like(reference, make_random_rows(sorted(ids.values()), 4000))
    assert_decodes_like(reference, make_random_rows(bytewise, 4000))


@pytest.mark.parametrize("name", IN_KERNEL)
def test_common_decoders_do_not_build_the_reference(name, monkeypatch):
    reference = make_small_reference(IN_KERNEL[name])
    rows = [[0, 1, 11], get_bytewise_ids(reference)]
    load_model(reference)
    monkeypatch.setattr(Reference, "_parse_content", None)
    assert make_decoder(reference).decode(rows, True) == reference.decode_batch(rows)


@pytest.mark.parametrize("name", MODELS)
def test_real_models_decode_as_in_the_reference(name):
    reference = load_model(get_model_source(name)).reference.tokenizer
    ids = sorted(reference.get_vocab().values())
    rows = [encoding.ids for encoding in reference.encode_batch(load_tricky_texts())]
    rows += [ids[start : start + 5] for start in range(0, len(ids), 5)]
    assert_decodes_like(reference, rows + make_random_rows(ids[:1100], 2000))


def make_sparse_reference():
    reference = tokenizers.Tokenizer(models.WordLevel({"a": 0, "b": 1, "long" * 50: 5}, "a"))
    reference.decoder = decoders.WordPiece()
    return reference


@pytest.fixture(scope="module")
def sparse_decoder():
    return make_decoder(make_sparse_reference(), max_result_bytes=1000)


@pytest.mark.parametrize(
    "rows",
    [
        ((0, 1), (1, 0)),
        np.array([[0, 1], [1, 0]], np.int32),
        [np.array([0, 1]), np.array([0, 1])[::-1]],
        [[np.int64(0), 1], [1, np.uint8(0)]],
    ],
)
def test_tuples_and_arrays_are_read_like_lists(sparse_decoder, rows):
    assert sparse_decoder.decode(rows, True) == ["a b", "b a"]


def test_empty_batches_and_rows_are_decoded(sparse_decoder):
    assert sparse_decoder.decode([], True) == sparse_decoder.decode(np.array([]), True) == []
    assert sparse_decoder.decode([[], [0], []], True) == ["", "a", ""]


@pytest.mark.parametrize("token", [-1, 3, 6, 2**31, 2**32, 2**64, -(2**32)])
def test_id_outside_the_vocabulary_is_named(sparse_decoder, token):
    with pytest.raises(InvalidRequestError, match=rf"ids\[1\]: {token} is not in the vocabulary"):
        sparse_decoder.decode([[0], [1, token]], True)


@pytest.mark.parametrize("token", [True, 1.0, "", "1", None, [], [1], {}, object()])
@pytest.mark.parametrize("after", [[], [0, 0, 0]])
def test_non_integer_id_is_rejected(sparse_decoder, token, after):
    with pytest.raises(InvalidRequestError, match=r"ids\[1\]: token ids must be integers"):
        sparse_decoder.decode([[0], [1, token, *after]], True)


@pytest.mark.parametrize("rows", [None, "ab", 1, [0, 1], ["ab"], [None], [{}], np.array(1)])
def test_rows_must_be_lists(sparse_decoder, rows):
    with pytest.raises(InvalidRequestError, match="must be a list"):
        sparse_decoder.decode(rows, True)


def test_long_tokens_are_decoded_up_to_the_limit(sparse_decoder):
    assert sparse_decoder.decode([[5] * 4], True) == [" ".join(["long" * 50] * 4)]
    with pytest.raises(LimitError, match="1004 bytes, over the limit of 1000"):
        sparse_decoder.decode([[5] * 5], True)


@pytest.mark.bounds
@pytest.mark.parametrize("name", ["byte level", "llama", "ctc"])
def test_huge_row_among_small_ones(name):
    reference = make_small_reference((IN_KERNEL | IN_REFERENCE)[name])
    long, broken = map(reference.token_to_id, ["long" * 30, "<0xE8>"])
    assert_decodes_like(
        reference, [[0], [long] * 50_000, [broken], [long] * 50_000 + [broken], [1]]
    )


@pytest.mark.parametrize("name", ["byte level", "llama"])
def test_invalid_utf8_is_replaced_as_in_the_reference(name):
    edge_bytes = b"\x20\x7f\x80\x8f\x90\x9f\xa0\xbf\xc1\xc2\xdf\xe0\xe1\xed\xef\xf0\xf1\xf4\xf5"
    to_token = BYTE_TO_CHAR.__getitem__ if name == "byte level" else "<0x{:02X}>".format
    reference = make_small_reference(IN_KERNEL[name], list(map(to_token, edge_bytes)))
    assert_decodes_like(reference, list(map(list, product(range(len(edge_bytes)), repeat=4))))


@pytest.mark.parametrize("last", ["a", "é▁", "語", "<0xE8>", "🦉"])
def test_multi_megabyte_text_has_the_correct_string_representation(last):
    reference = make_small_reference(IN_KERNEL["llama"], [*TOKEN_STRINGS, "🦉"])
    row = [reference.token_to_id("long" * 30)] * 30_000 + [reference.token_to_id(last)]
    (text,) = make_decoder(reference).decode([row], True)
    assert (text, text.isascii()) == (reference.decode(row), last == "a")


def test_one_invalid_byte_replaces_a_whole_long_run():
    reference = make_small_reference(IN_KERNEL["llama"])
    char = list(map(reference.token_to_id, ["<0xE8>", "<0xaa>", "<0x9E>"]))
    ids = np.array(char * 200_000, np.int32)
    batch = {"input_ids": np.append(ids, ids[:-1]), "row_offsets": [0, 600_000, 1_199_999]}
    texts = make_decoder(reference).decode(batch, True)
    assert texts == ["語" * 200_000, "\ufffd" * 599_999]


@pytest.mark.parametrize("rows", [[[5] * 100_000], [[5] * 10] * 10_000], ids=["long", "many"])
def test_memory_is_reserved_and_the_call_can_be_cancelled(rows):
    decoder = make_decoder(make_sparse_reference())
    reservations, context = [], copy_context()
    context.run(supervisor.set, reservations.append)
    texts = context.run(decoder.decode, rows, True)
    size = sum(map(sys.getsizeof, texts))
    assert size <= sum(reservations) <= max(accumulate(reservations)) <= 5 * size
    context.run(supervisor.set, lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        context.run(decoder.decode, rows, True)


def test_reference_decoder_enforces_max_reference_bytes():
    decoder = make_decoder(make_small_reference(IN_REFERENCE["ctc"]), max_reference_bytes=100)
    assert decoder.decode([[0] * 100], True) == ["a"]
    with pytest.raises(LimitError, match="over the limit of 100"):
        decoder.decode([[0] * 101], True)


@pytest.mark.parametrize("decoder", [decoders.WordPiece(), decoders.CTC()])
def test_ids_that_the_model_can_emit_decode_to_nothing(decoder):
    reference = make_sparse_reference()
    reference.decoder = decoder
    model = load_model(reference)
    model = model._replace(info=replace(model.info, model_vocab_size=8))
    decoder = Decoder(model, Resources(), SINGLE_THREAD)
    for skip in (True, False):
        assert decoder.decode([[3, 7, 0, 6, 1], [7]], skip) == [reference.decode([0, 1]), ""]
    assert decoder.get_token_bytes([3, 7]) == [b"", b""]
    with pytest.raises(InvalidRequestError, match="8 is not in the vocabulary"):
        decoder.decode([[8]], True)


@pytest.mark.parametrize("options", [{}, {"dtype": "int64"}, {"padding": True, "pad_token_id": 0}])
def test_what_encode_returns_is_decoded(options):
    tokenizer, texts = load_shared_model("gpt2")[0], ["The sea is calm", "", "Owl 🦉"]
    assert tokenizer.decode(tokenizer.encode(texts, **options)) == texts


def test_tensors_of_other_libraries_are_read(sparse_decoder):
    class Tensor:
        def __dlpack__(self, **options):
            return np.array([[0, 1], [1, 0]]).T.__dlpack__(**options)

    assert sparse_decoder.decode(Tensor(), True) == ["a b", "b a"]


@pytest.mark.parametrize(
    ("ids", "offsets", "message"),
    [
        ([0, 1], [0, 3], "row_offsets must"),
        ([0, 1], [-1, 2], "row_offsets must"),
        ([0, 1], [0, 2, 1], "row_offsets must"),
        ([0, 1], [0.0, 2.0], "row_offsets must"),
        ([0, 1], [], "row_offsets must"),
        ([[0, 1]], [0, 1], "must be flat"),
        ([0.0], [0, 1], "must be integers"),
        ([0, 2**32], [0, 1, 2], r"ids\[1\]: 4294967296 is not"),
        (np.int32([0, -1]), [0, 1, 2], r"ids\[1\]: -1 is not"),
        ([0, 3], [0, 1, 2], r"ids\[1\]: 3 is not"),
    ],
)
def test_invalid_flat_rows_are_rejected(sparse_decoder, ids, offsets, message):
    with pytest.raises(InvalidRequestError, match=message):
        sparse_decoder.decode({"input_ids": np.array(ids), "row_offsets": np.array(offsets)}, True)


@pytest.mark.parametrize(
    ("decoder", "tokens", "expected"),
    [
        ("byte level", ["Ġa", "è", "<s>"], [b" a", b"\xe8", b"<s>"]),
        ("llama", ["▁a", "<0xE8>", "<0x20>"], [b" a", b"\xe8", b" "]),
        ("wordpiece", ["a", "##a"], [b" a", b"a"]),
        ("bpe", ["a", "a</w>"], [b"a", b"a "]),
        ("two spaces stripped", ["▁a", "<0xE8>"], [b" a", b"\xe8"]),
    ],
)
def test_token_bytes_are_those_inside_a_text(decoder, tokens, expected):
    reference = make_small_reference((IN_KERNEL | IN_REFERENCE)[decoder])
    tokenizer = Tokenizer.load(reference, device="cpu")
    assert tokenizer.token_bytes(tokenizer.token_ids(tokens)) == expected


def test_token_ids_are_those_of_the_reference():
    reference = make_small_reference(None)
    tokenizer = Tokenizer.load(reference, device="cpu")
    tokens = [*reference.get_vocab(), "none", ""]
    assert tokenizer.token_ids(tokens) == list(map(reference.token_to_id, tokens))
    for invalid in ("a", [1], None):
        with pytest.raises(InvalidRequestError, match="list of strings"):
            tokenizer.token_ids(invalid)
