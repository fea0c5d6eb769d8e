"""The rules of an encode call, with literal values. Each of `a` to `z` is one token for BERT."""

import numpy as np
import pytest
import tokenizers

from tests.support.data import get_model_source
from tests.support.loading import (
    FAMILIES,
    copy_reference,
    load_on_kernels,
    load_shared_model,
    make_byte_tokenizer,
    make_letter_tokenizer,
)
from tests.support.oracle import ALL_OUTPUTS, assert_batches_equal, assert_matches_oracle
from tokenport import InvalidRequestError, LimitError, Tokenizer

pytestmark = pytest.mark.bounds
WINDOWS = {"return_overflowing_tokens": True}


@pytest.fixture
def bert():
    return load_shared_model("bert-base-uncased")[0]


def split_rows(batch, name):
    return [row.tolist() for row in np.split(batch[name], batch["row_offsets"][1:-1])]


def encode_to_strings(tokenizer, *texts, **options):
    batch = tokenizer.encode(*texts, add_special_tokens=False, **options)
    return ["".join(tokenizer.tokens(row)) for row in split_rows(batch, "input_ids")]


def count_lookups(tokenizer, *texts, **options):
    previous_count = tokenizer.usage().memo_lookups
    tokenizer.encode(*texts, **options)
    return tokenizer.usage().memo_lookups - previous_count


def test_defaults(bert):
    assert {name: tensor.tolist() for name, tensor in bert.encode("Hello, world").items()} == {
        "input_ids": [101, 7592, 1010, 2088, 102],
        "attention_mask": [1] * 5,
        "row_offsets": [0, 5],
    }


def test_windows_start_opposite_the_truncation_side(bert):
    options = {"max_length": 3, "stride": 1, **WINDOWS}
    assert encode_to_strings(bert, "a b c d e f", **options) == ["abc", "cde", "ef"]
    assert encode_to_strings(bert, "a b c d e f", **options, truncation_side="left") == [
        "def",
        "bcd",
        "ab",
    ]


@pytest.mark.parametrize(
    ("first", "second", "row"),
    [
        *((9, 8, "aaabb"), (8, 9, "aabbb"), (8, 8, "aabbb"), (1, 9, "abbbb"), (5000, 7, "aaabb")),
        *((5001, 5000, "aaabb"), (5000, 5001, "aabbb"), (5000, 5000, "aabbb")),
    ],
)
def test_the_longer_text_gets_the_odd_token(bert, first, second, row):
    assert encode_to_strings(bert, "a " * first, "b " * second, max_length=5) == [row]


def test_stored_padding_and_truncation_are_ignored():
    tokenizer, _ = load_shared_model("all-MiniLM-L6-v2")
    assert tokenizer.encode(["a", "b " * 600])["row_offsets"].tolist() == [0, 3, 605]


@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_tensors_without_elements_keep_their_type_and_rank(dtype):
    gpt2, _ = load_shared_model("gpt2")
    for texts, padding, shape in (([], True, (0, 0)), (["", ""], True, (2, 0)), ([], False, (0,))):
        batch = gpt2.encode(texts, padding=padding, dtype=dtype, **ALL_OUTPUTS)
        assert (batch["input_ids"].shape, batch["input_ids"].dtype) == (shape, dtype)
        assert batch["offset_mapping"].shape == (*shape, 2)
    assert gpt2.encode([], padding="max_length")["input_ids"].shape == (0, 0)
    assert gpt2.encode([""], **WINDOWS)["overflow_to_sample_mapping"].tolist() == [0]


def test_whitespace_batch_is_all_padding(bert):
    options = {"add_special_tokens": False, "padding": "max_length", "max_length": 16}
    batch = bert.encode(["  ", "\n\r", "\t"], **options)
    assert batch["input_ids"].tolist() == batch["attention_mask"].tolist() == [[0] * 16] * 3


@pytest.mark.parametrize("model", FAMILIES)
def test_right_truncation_stops_reading(model):
    tokenizer, text = load_shared_model(model)[0], "word " * 100_000
    assert count_lookups(tokenizer, text) >= 100_000
    assert count_lookups(tokenizer, text, max_length=16) < 100
    assert count_lookups(tokenizer, "why", text, max_length=16) < 100
    for length in (16, 17):  # With an odd token, as far as it takes to know the longer text.
        assert count_lookups(tokenizer, text, text[:1000], max_length=length) < 5000


def test_truncation_builds_no_windows(bert):
    batch = bert.encode(["a " * 10_000, "a"], max_length=8, stride=4)
    assert batch["row_offsets"].tolist() == [0, 8, 11]
    assert batch["truncated"].tolist() == [True, False]
    assert "overflow_to_sample_mapping" not in batch


def test_later_windows_take_their_types_from_the_template():
    tokenizer, oracle = load_shared_model("xlm-roberta-base")
    options = {"max_length": 7, "truncation": "only_second", **WINDOWS, **ALL_OUTPUTS}
    batch = tokenizer.encode("q", "a b c d", **options)
    assert split_rows(batch, "token_type_ids") == [[0] * 7] * 2
    assert split_rows(batch, "sequence_ids") == [[-1, 0, -1, -1, 1, 1, -1]] * 2
    oracle.reference.enable_truncation(7, strategy="only_second")
    assert 1 in oracle.reference.encode("q", "a b c d").overflowing[0].type_ids


def test_windows_and_padding_are_labelled_without_a_template(tmp_path):
    tokenizer, _ = load_on_kernels(make_letter_tokenizer(), tmp_path)
    options = {"max_length": 3, "truncation": "only_second", "padding": True}
    batch = tokenizer.encode("q", "a b c", **options, **WINDOWS, **ALL_OUTPUTS)
    assert batch["token_type_ids"].tolist() == [[0, 1, 1], [0, 1, 0]]
    assert batch["sequence_ids"].tolist() == [[0, 1, 1], [0, 1, -1]]


def test_windows_keep_the_offsets_of_the_untruncated_text(tmp_path):
    reference = copy_reference("gpt2")
    reference.post_processor = tokenizers.processors.ByteLevel(True, trim_offsets=True)
    tokenizer, _ = load_on_kernels(reference, tmp_path)
    batch = tokenizer.encode("one two six", max_length=2, **WINDOWS, **ALL_OUTPUTS)
    assert split_rows(batch, "offset_mapping") == [[[0, 3], [4, 7]], [[8, 11]]]
    reference.enable_truncation(2)
    assert reference.encode("one two six").overflowing[0].offsets == [(7, 11)]


def test_word_offsets_do_not_depend_on_the_word_index(tmp_path):
    reference, words = make_byte_tokenizer(), ["\x01 b"] * 2
    reference.normalizer = tokenizers.normalizers.Nmt()
    reference.post_processor = tokenizers.processors.ByteLevel(True, trim_offsets=True)
    tokenizer, _ = load_on_kernels(reference, tmp_path)
    batch = tokenizer.encode(words, is_split_into_words=True, return_offsets_mapping=True)
    assert batch["offset_mapping"].tolist() == [[1, 1], [2, 3]] * 2
    assert reference.encode(words, is_pretokenized=True).offsets[2] == (2, 2)


@pytest.mark.parametrize("model", ["xlm-roberta-base", "t5-small"])
@pytest.mark.parametrize("start", ["", "a</s>"])
def test_deleted_first_character_shifts_no_offsets(model, start):
    tokenizer, text = load_shared_model(model)[0], start + "\x01hello big world"
    batch = tokenizer.encode(text, add_special_tokens=False, return_offsets_mapping=True)
    assert (batch["offset_mapping"][-2:] - len(start)).tolist() == [[7, 10], [11, 16]]
    reference_offsets = tokenizer.reference.encode(text, add_special_tokens=False).offsets
    assert reference_offsets[-1][1] - len(start) == 15


@pytest.mark.parametrize(
    ("pairs", "options", "message"),
    [
        ("b", WINDOWS, "truncation: windows over pairs need `only_first` or `only_second`"),
        (None, {**WINDOWS, "truncation": False}, "windows need truncation"),
        (None, {"max_length": 2}, "max_length: 2 must be more than the template's 2 tokens"),
        (None, {"max_length": 8, "stride": 6, **WINDOWS}, r"plus stride \(6\)"),
        ("b", {"max_length": 9, "truncation": "only_second"}, r"texts\[1\].*max_first_length"),
        (
            "b " * 6,
            {"max_length": 9, "truncation": "only_first"},
            r"text_pairs\[0\]: is not shortened",
        ),
        (
            "b b b",
            {"max_length": 11, "truncation": "only_second", "stride": 2, **WINDOWS},
            r"texts\[1\].*stride \(2\)",
        ),
        (None, {"max_length": 7, "truncation": False}, r"texts\[1\]: has 8 tokens.*\(7\)"),
        ("b " * 510, {"padding": "max_length"}, r"texts\[0\]: has 514 tokens.*\(512\)"),
        (["b"], {}, "text_pairs: has 1 entries for 2 texts"),
        (None, {"max_length": 10, "pad_to_multiple_of": 8}, "must be a multiple"),
        (None, {"max_lenght": 8}, "max_lenght: unknown field"),
        (None, {"max_length": "8"}, "max_length: .*integer"),
        (None, {"max_length": True}, "max_length: .*integer"),
        (None, {"stride": -1}, "stride: .*greater than or equal to 0"),
        (None, {"padding": ["longest"]}, "padding: .*'longest' or 'max_length'"),
    ],
)
def test_option_errors_name_the_cause(bert, pairs, options, message):
    with pytest.raises(InvalidRequestError, match=message):
        bert.encode(["a", "a b c d e f"], pairs, **options)


@pytest.mark.parametrize("options", [{"truncation": True}, {"padding": "max_length"}, WINDOWS])
def test_max_length_is_required_if_the_model_has_no_default(options, tmp_path):
    with pytest.raises(InvalidRequestError, match="max_length: required for"):
        load_on_kernels(make_letter_tokenizer(), tmp_path)[0].encode("a", **options)


def test_max_length_may_exceed_the_models(bert):
    assert len(bert.encode("a " * 900, truncation=True)["input_ids"]) == 512
    assert len(bert.encode("a " * 900, max_length=700)["input_ids"]) == 700


def test_max_first_length(bert):
    options = {"max_length": 4, "max_first_length": 2, "truncation": "only_second"}
    assert encode_to_strings(bert, "a b c d e", "x y z", **options, **WINDOWS) == ["abxy", "abz"]
    assert encode_to_strings(bert, "a b c d e", "x y z", **options, truncation_side="left") == [
        "deyz"
    ]
    assert encode_to_strings(bert, "a b c", max_first_length=2) == ["abc"]
    flags = bert.encode(["a b c", "a b"], "x", max_first_length=2)["truncated"]
    assert flags.tolist() == [True, False]


def test_one_string_is_paired_with_every_text(bert):
    texts, options = ["a b c d e f g", "", "h"], {"max_length": 8, **ALL_OUTPUTS}
    assert_batches_equal(
        bert.encode("q", texts, **options), bert.encode(["q"] * 3, texts, **options)
    )
    assert_batches_equal(
        bert.encode(texts, "q", **options), bert.encode(texts, ["q"] * 3, **options)
    )
    assert bert.encode("q", [])["row_offsets"].tolist() == [0]


def test_word_ids_are_indexes_of_the_provided_words(bert):
    batch = bert.encode(["New York", "", "tokenizing"], is_split_into_words=True, **ALL_OUTPUTS)
    assert batch["word_ids"].tolist() == [-1, 0, 0, 2, 2, -1]
    assert batch["offset_mapping"][1:-1].tolist() == [[0, 3], [4, 8], [0, 5], [5, 10]]


@pytest.mark.parametrize(("unit", "span"), [("char", [4, 5]), ("byte", [8, 9]), ("utf16", [5, 6])])
def test_offset_units(bert, unit, span):
    batch = bert.encode("é 😀 a", return_offsets_mapping=True, offset_unit=unit)
    assert batch["offset_mapping"][-2].tolist() == span


def test_split_special_tokens_is_no_sanitizer(bert):
    assert 102 not in bert.encode("[SEP]", split_special_tokens=True)["input_ids"][:-1]
    tokenizer, _ = load_shared_model("xlm-roberta-base")
    assert 2 in tokenizer.encode("</s>", split_special_tokens=True)["input_ids"][:-1]


def test_template_that_repeats_and_reorders_texts(tmp_path):
    reference = make_letter_tokenizer()
    reference.post_processor = tokenizers.processors.TemplateProcessing(
        single="$A z $A:1", pair="z $B:2 $A:1", special_tokens=[("z", 26)]
    )
    tokenizer, oracle = load_on_kernels(reference, tmp_path)
    assert tokenizer.encode("a b")["input_ids"].tolist() == [1, 2, 26, 1, 2]
    assert tokenizer.count("a b").counts.tolist() == [5]
    assert_matches_oracle(tokenizer, oracle, ["a b c"], ["d e f g"], max_length=6, **ALL_OUTPUTS)


def test_counts_ignore_truncation_and_windows_match_encode(bert):
    texts = ["", "a", "a " * 9, "a " * 1000]
    assert bert.count(texts, max_length=4, truncation=False).counts.tolist() == [2, 3, 11, 1002]
    assert bert.count(texts).windows is None
    options = {"max_length": 9, "stride": 2, "truncation": "only_second", **WINDOWS}
    counts = bert.count("q", texts, **options)
    assert counts.counts.tolist() == [4, 5, 13, 1004]
    samples = bert.encode("q", texts, **options)["overflow_to_sample_mapping"]
    assert counts.windows.tolist() == np.bincount(samples).tolist() == [1, 1, 3, 333]
    assert bert.count([["a", "b c"], []], is_split_into_words=True).counts.tolist() == [5, 2]


def test_decoding(bert):
    ids = [[101, 7592, 2088, 102], []]
    assert bert.decode(ids) == ["hello world", ""]
    assert bert.decode(ids, skip_special_tokens=False)[0] == "[CLS] hello world [SEP]"
    assert bert.tokens([101, 30522]) == ["[CLS]", None]
    with pytest.raises(InvalidRequestError, match=r"ids\[1\]: 30522 is not in the vocabulary"):
        bert.decode([[1], [30522]])
    with pytest.raises(InvalidRequestError, match="ids: must be integers"):
        bert.tokens([-1])


def test_max_result_bytes_may_exceed_int64():
    tokenizer = Tokenizer.load(
        get_model_source("bert-base-uncased"), device="cpu", max_result_bytes=9**99
    )
    assert tokenizer.encode(["a"])["input_ids"].tolist() == [101, 1037, 102]


def test_results_over_max_result_bytes_are_rejected():
    tokenizer = Tokenizer.load(
        get_model_source("bert-base-uncased"), device="cpu", max_result_bytes=1000
    )
    with pytest.raises(LimitError, match="over the limit of 1000"):
        tokenizer.encode(["a"] * 1000, padding="max_length", max_length=2**31 - 1)
    with pytest.raises(LimitError, match="over the limit of 1000"):
        tokenizer.decode([[7592] * 1000])
    options = {"max_length": 1 << 21, "stride": (1 << 21) - 4, "truncation": "only_second"}
    with pytest.raises(LimitError, match=r"would be \d{21} bytes"):  # Over 2**63 cells.
        tokenizer.encode([""] * 3_000_000, "a " * (1 << 22), **options, **WINDOWS)
