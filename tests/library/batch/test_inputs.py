"""The accepted types of `texts`, and the errors for other input."""

import sys

import numpy as np
import pytest

from tests.support.loading import load_shared_model
from tests.support.oracle import ALL_OUTPUTS, assert_batches_equal
from tokenport import DeviceError, InvalidRequestError, InvalidTextError, Texts

pytestmark = pytest.mark.bounds
# One for each width in which Python stores characters.
STRINGS = ["plain", "", "café", "漢字\0", "😀 " * 40]


class StringSubclass(str):
    def __getitem__(self, _):
        return self * 5


@pytest.fixture
def gpt2():
    return load_shared_model("gpt2")[0]


def test_every_container_gives_the_same_rows(gpt2):
    strings = [string + "." for string in STRINGS]  # NumPy drops a last NUL.
    encoded = [string.encode() for string in strings]
    packed = Texts.from_utf8(b"".join(encoded), np.cumsum([0, *map(len, encoded)]))
    assert [packed[index] for index in range(len(packed))] == strings
    expected = load_shared_model("gpt2")[1].encode(strings, strings, **ALL_OUTPUTS)
    for texts in (
        *(strings, tuple(strings), list(map(StringSubclass, strings))),
        *(np.array(strings), np.array(strings, object), packed, Texts.from_strings(strings)),
    ):
        assert_batches_equal(gpt2.encode(texts, texts, **ALL_OUTPUTS), expected)


def test_long_string_subclass_encodes_like_a_string(gpt2):
    text = "word " * 300_000
    assert_batches_equal(gpt2.encode(StringSubclass(text)), gpt2.encode(text))


def test_results_are_contiguous_and_outlive_the_next_call(gpt2):
    batch = gpt2.encode(STRINGS, **ALL_OUTPUTS)
    copy = {name: tensor.copy() for name, tensor in batch.items()}
    gpt2.encode(["other " * 100] * 5, **ALL_OUTPUTS)
    assert_batches_equal(batch, copy)
    assert all(tensor.flags.c_contiguous for tensor in batch.values())
    assert batch.device == "cpu"


@pytest.mark.parametrize(
    ("texts", "pairs", "as_words", "message"),
    [
        (None, None, False, "texts: must be a string or a list of strings, not NoneType"),
        (b"a", None, False, "texts: .* not bytes"),
        (np.array("a"), None, False, "texts: .* not ndarray"),
        (["a", 1], None, False, r"texts\[1\]: must be a string, not int"),
        (["a"], [["b"]], False, r"text_pairs\[0\]: must be a string, not list"),
        ("a", None, True, "texts: with is_split_into_words, must be a list"),
        ([["a"], "b"], None, True, r"texts\[1\]: with is_split_into_words"),
        ([["a"], ["b", None]], None, True, r"texts\[1\]\[1\]: must be a string"),
    ],
)
def test_invalid_type_error_names_the_field(gpt2, texts, pairs, as_words, message):
    with pytest.raises(InvalidRequestError, match=message):
        gpt2.encode(texts, pairs, is_split_into_words=as_words)


@pytest.mark.parametrize("text", ["\ud800", "😀\udfff", "\ud83d\ude00"], ids=ascii)
def test_lone_surrogate_error_names_the_text(gpt2, text):
    with pytest.raises(InvalidTextError, match=r"texts\[1\]: holds a lone surrogate"):
        gpt2.encode(["a", text])
    long = "word " * 300_000
    with pytest.raises(InvalidTextError, match=r"texts\[2\]: holds a lone surrogate"):
        gpt2.encode([long, "", long + text + long, text])


def test_encoding_caches_no_utf8_in_the_string(gpt2):
    text = "café " * 1000
    size = sys.getsizeof(text)
    gpt2.encode(text)
    assert sys.getsizeof(text) == size


@pytest.mark.parametrize(
    ("data", "offsets", "message"),
    [
        (b"ab", [], "must start at 0 and end at the 2 bytes"),
        (b"ab", [1, 2], "must start at 0"),
        (b"ab", [0, 3], "must start at 0"),
        (b"ab", [0, 9, 2], r"texts_offsets\[2\]: is below"),
        ("aé".encode(), [0, 2, 3], r"texts\[0\]: .* ends inside a character"),
        (b"ab\xff", [0, 1, 3], r"texts\[1\]: not valid UTF-8 at byte 1"),
        (b"a\xe6\xbc", [0, 3], "not valid UTF-8 at byte 1"),
        (b"\xed\xa0\x80", [0, 3], "not valid UTF-8 at byte 0"),
        (b"\xc0\x80", [0, 2], "not valid UTF-8 at byte 0"),
        pytest.param(
            "漢".encode() * 100_000 + b"\xff", [0, 300_001], "at byte 300000", id="far in"
        ),
    ],
)
def test_invalid_buffer_error_names_the_position(data, offsets, message):
    with pytest.raises(InvalidTextError, match=message):
        Texts.from_utf8(data, offsets)


def test_cpu_tokenizer_rejects_gpu_calls(gpt2):
    assert gpt2.devices == ("cpu",)
    for call in (lambda texts: gpt2.encode(texts, device="gpu"), gpt2.encode_on_gpu, gpt2.upload):
        with pytest.raises(DeviceError, match="loaded for the CPU only"):
            call(["a"])
