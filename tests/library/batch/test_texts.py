"""Packing strings and checking bytes agree with Python's own codec."""

import random

import numpy as np
import pytest

from tokenport import InvalidTextError, Texts
from tokenport.batch.texts import PADDING, UnpackedTexts

pytestmark = pytest.mark.bounds
ALPHABETS = [
    "ab\0\x7f",
    "a\x80éÿ",
    "aé\u07ff\u0800漢\ud7ff\ue000\uffff",
    "aé漢\U00010000\U0010ffff",
]


def make_random_strings(rng):
    pools = [alphabet + "a" * rng.choice([0, 200]) for alphabet in rng.choices(ALPHABETS, k=400)]
    return ["".join(rng.choices(pool, k=rng.randrange(140))) for pool in pools]


def test_strings_of_every_width_and_length():
    strings = make_random_strings(random.Random(0))
    texts = Texts.from_strings(strings)
    assert [texts[index] for index in range(len(texts))] == strings


def test_texts_are_indexed_like_a_list():
    texts = Texts.from_strings(["a", "語", "bc"])
    assert [texts[index] for index in (-3, -2, -1)] == list(texts) == ["a", "語", "bc"]
    for index in (-4, 3):
        with pytest.raises(IndexError):
            texts[index]


def test_pack_slice_returns_the_character_range():
    rng = random.Random(1)
    strings = make_random_strings(rng)
    source, joined = UnpackedTexts(strings, "texts"), "".join(strings)
    for _ in range(50):
        begin, end = sorted(rng.sample(range(1, len(joined)), 2))
        packed = source.pack_slice(
            begin, end, *np.searchsorted(source.offsets, [begin, end]).tolist()
        )
        assert "".join(packed[index] for index in range(len(packed))) == joined[begin:end]


@pytest.mark.parametrize("other", ["a", "漢", "😀"])
@pytest.mark.parametrize("position", [0, 31, 32, 70])
def test_lone_surrogate_is_rejected_at_any_position(other, position):
    with pytest.raises(InvalidTextError, match=r"texts\[1\]: holds a lone surrogate"):
        Texts.from_strings(["", "a" * position + "\udfff" + other])


def test_invalid_utf8_is_reported_at_the_same_byte_as_in_python():
    rng, rejected_count = random.Random(2), 0
    edge_bytes = bytes.fromhex("41 7f 80 8f 90 9f a0 bf c0 c1 c2 df e0 e1 ed ef f0 f1 f4 f5 ff")
    for _ in range(20_000):
        prefix = ("a" * rng.choice([0, *range(55, 66)]) + rng.choice(["", "é", "😀"])).encode()
        data = prefix + bytes(rng.choices(edge_bytes, k=rng.randrange(5))) + b"a" * rng.randrange(2)
        padded = data + bytes([rng.choice(edge_bytes)]) * PADDING
        try:
            expected = data.decode()
        except UnicodeDecodeError as error:
            rejected_count += 1
            with pytest.raises(InvalidTextError, match=f"at byte {error.start}$"):
                Texts(padded, [0, len(data)])
        else:
            assert Texts(padded, [0, len(data)])[0] == expected
    assert 10_000 < rejected_count < 19_000


@pytest.mark.parametrize(
    "offsets", [[0, 9], [0, 99, 3], [0, -5, 3], [1, 3], [], [[0, 3]], [0, 2, 3]]
)
def test_invalid_offsets_are_rejected(offsets):
    with pytest.raises(InvalidTextError):
        Texts("aé".encode() + bytes(PADDING), offsets)


def test_padded_buffer_is_not_copied():
    buffer = np.frombuffer(bytearray(b"abc" + bytes(PADDING)), np.uint8)
    assert np.shares_memory(Texts(buffer, [0, 1, 3]).data, buffer)
    with pytest.raises(InvalidTextError, match="padding bytes"):
        Texts(buffer[:3], [0, 3])
