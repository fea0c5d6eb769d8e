"""The invariants of chunks, on each family of model."""

import random

import pytest
import tokenizers

from tests.library.chunking.invariants import check_chunks
from tests.support.data import load_corpus
from tests.support.loading import (
    load_on_kernels,
    load_shared_model,
    load_with_oracle,
    make_letter_tokenizer,
)
from tests.support.oracle import save_tokenizer
from tokenport import InvalidRequestError, LimitError, Texts, Tokenizer, supervisor
from tokenport.engines.cpu.engine import CpuEngine

MODELS = ("bert-base-uncased", "gpt2", "roberta-base", "t5-small", "llama3", "mistral-v3")
WORDS = """
    the of tokenization Antidisestablishmentarianism café naïve 1234567 x (see) 🦀🦀 e.g. Dr. it's
    <s> </s> [SEP] <|endoftext|> слово λόγος a\u0301 \x01 foo.bar(baz) ﬁn
""".split()  # noqa: SIM905
GAPS = {" ": 60, ". ": 6, "?” ": 1, ", ": 4, "\n": 2, ".\r\n\r\n": 1, " \n \n": 1, "\t\xa0  ": 2}
UNSPACED = "我们的世界是一个很大地方这里有许多人在学习日本語ですカタカナภาษาไทย😀"


def make_prose(rng, words):
    gaps = rng.choices(list(GAPS), list(GAPS.values()), k=words)
    return "".join(gap + rng.choice(WORDS) for gap in gaps) + rng.choice(["", " ", "\n"])


def get_chunk_texts(tokenizer, text, **options):
    return [chunk.text for chunk in tokenizer.chunk(text, **options)[0]]


@pytest.fixture
def bert():
    return load_shared_model("bert-base-uncased")[0]


@pytest.fixture
def job_sizes(monkeypatch):
    """The bytes of each batch that the engine tokenizes."""
    sizes, encode = [], CpuEngine.encode

    def record_size(engine, job):
        sizes.append(job.texts.size)
        return encode(engine, job)

    monkeypatch.setattr(CpuEngine, "encode", record_size)
    return sizes


@pytest.mark.parametrize("model", MODELS)
def test_random_prose(model):
    rng = random.Random(model)
    for _ in range(8):
        max_length = rng.choice([9, 14, 33, 100])
        stride = rng.choice([0, 0, 1, max_length // 4, max_length - 3])
        texts = [make_prose(rng, rng.choice([0, 1, 30, 150])) for _ in range(3)]
        check_chunks(load_shared_model(model)[0], texts, max_length, stride, rng.random() < 0.7)


@pytest.mark.parametrize("model", MODELS)
def test_text_without_spaces(model):
    rng, tokenizer = random.Random(model), load_shared_model(model)[0]
    alphabets = UNSPACED, UNSPACED + "。，」", "abcdefghijklmnop0123456789+/", "a", "=-"
    texts = ["".join(rng.choices(alphabet, k=300)) for alphabet in alphabets]
    for max_length, stride in ((8, 0), (24, 6), (64, 0)):
        for chunks in check_chunks(tokenizer, texts, max_length, stride)[:2]:
            assert all(2 * chunk.count >= max_length for chunk in chunks[:-1] if max_length > 8)


@pytest.mark.parametrize("name", ["tricky", "prose", "code", "multilingual"])
@pytest.mark.parametrize("model", ["gpt2", "t5-small"])
def test_real_text(model, name):
    texts = [text[:800] for text in load_corpus(name)[: 130 if name == "tricky" else 8]]
    check_chunks(load_shared_model(model)[0], texts, 40, 7)


@pytest.mark.bounds
def test_chunk_ends_at_the_strongest_boundary_past_half_of_max_length(bert):
    def get_first_chunk(text):
        return get_chunk_texts(bert, text, max_length=10, add_special_tokens=False)[0]

    assert get_first_chunk("a b c d e\n\nf\ng. h i j k l") == "a b c d e"
    assert get_first_chunk("a b c d\n\ne f\ng. h i j k l") == "a b c d\n\ne f"
    assert get_first_chunk("a b c d\ne f g. h i j k l") == "a b c d\ne f g."
    assert get_first_chunk("a b c. d e f g h i j k l") == "a b c. d e f g h i"
    assert get_first_chunk("a b c d e. F Dr. Who j k l") == "a b c d e."
    assert get_first_chunk("一二三四五六。七八，九十一二") == "一二三四五六。"
    assert get_first_chunk("一二三。四五六，七八九十一二") == "一二三。四五六，"
    assert get_first_chunk("a " + "zq" * 20) == "a " + "zq" * 4 + "z"


def test_long_word_is_split_between_tokens():
    gpt2 = load_shared_model("gpt2")[0]
    text = "internationalgovernmentinformationdevelopment" * 5
    ends = {end for _, end in gpt2.reference.encode(text).offsets}
    assert {chunk.end for chunk in check_chunks(gpt2, [text], 3)[0]} < ends


@pytest.mark.bounds
def test_overlap_is_whole_words_or_else_tokens(bert):
    options = {"max_length": 4, "stride": 2, "add_special_tokens": False}
    assert get_chunk_texts(bert, "a b c d e f g", **options) == ["a b c d", "c d e f", "e f g"]
    assert get_chunk_texts(bert, "a b tokenizing e f", **options)[1] == "tokenizing e f"
    assert get_chunk_texts(bert, "a x-y b", **options) == ["a x-y", "b"]
    assert get_chunk_texts(bert, "一二三四五六", **options) == ["一二三四", "三四五六"]
    assert get_chunk_texts(bert, "a b c d x-y", **options) == ["a b c d", "x-y"]


@pytest.mark.bounds
@pytest.mark.parametrize(
    ("unit", "codec", "width"), [("byte", "utf-8", 1), ("utf16", "utf-16-le", 2)]
)
def test_offset_units(bert, unit, codec, width):
    texts = ["", make_prose(random.Random(0), 90), " \n", make_prose(random.Random(1), 90)]
    by_chars = bert.chunk(texts, max_length=16, stride=4)
    assert bert.chunk(Texts.from_strings(texts), max_length=16, stride=4) == by_chars
    assert by_chars[0] == by_chars[2] == bert.chunk([]) == []
    results = bert.chunk(texts, max_length=16, stride=4, offset_unit=unit)
    for text, chunks, expected in zip(texts, results, by_chars, strict=True):
        parts = [text.encode(codec)[width * c.start : width * c.end].decode(codec) for c in chunks]
        assert parts == [chunk.text for chunk in chunks] == [chunk.text for chunk in expected]


@pytest.mark.bounds
@pytest.mark.parametrize(
    "cluster",
    [
        "👩‍🔧",
        "👍🏽",
        "🇩🇪",
        "1️⃣",
        "e\u0323\u0301",
        "क्षि",
        "น้ำ",
        "\u1112\u1161\u11ab",
        "ကာ",
        "a \u0301",
    ],
)
def test_grapheme_cluster_that_fits_is_never_split(cluster):
    gpt2 = load_shared_model("gpt2")[0]
    token_count = int(gpt2.count(cluster).counts[0])
    for max_length in range(token_count, 2 * token_count + 4):
        for stride in (0, max_length - 1):
            texts = get_chunk_texts(gpt2, cluster * 7, max_length=max_length, stride=stride)
            assert {text.replace(cluster, "") for text in texts} == {""}


@pytest.mark.bounds
def test_grapheme_cluster_over_max_length_is_split_between_characters():
    texts = get_chunk_texts(load_shared_model("gpt2")[0], "ab👩‍🔧", max_length=5)
    assert texts == ["ab", "👩\u200d", "🔧"]


def test_splitting_an_oversized_flag_keeps_later_flags_whole():
    llama = load_shared_model("llama3")[0]
    indicators = [chr(code) for code in range(0x1F1E6, 0x1F200)]
    flags = [first + second for first in indicators for second in indicators]
    token_counts = dict(
        zip(flags, llama.count(flags, add_special_tokens=False).counts, strict=True)
    )
    small, large = min(flags, key=token_counts.get), max(flags, key=token_counts.get)
    assert token_counts[small] < token_counts[large]
    text = "".join(random.Random(0).choices([small, large], k=20_000))

    table = llama.locate_chunks(text, max_length=int(token_counts[small]), add_special_tokens=False)
    assert {text[end - 1 : end + 1] for end in table.ends.tolist() if end % 2} == {large}


@pytest.mark.parametrize("model", ["gpt2", "bert-base-uncased", "t5-small", "mistral-v3"])
def test_random_grapheme_clusters(model):
    rng = random.Random(model)
    alphabet = "aa。 \n👩👩\u200d\u200d\ufe0f🏽🇩🇪🇩🇪\u0301कक\u094d\u093f\u1112\u1161\u11ab한ำ"
    for max_length, stride in ((24, 0), (24, 20), (40, 9)):
        texts = ["".join(rng.choices(alphabet, k=150)) for _ in range(10)]
        check_chunks(load_shared_model(model)[0], texts, max_length, stride)


@pytest.mark.parametrize(
    ("model", "alphabet", "suffix"),
    [
        ("gpt2", "ACGT", ""),
        ("gpt2", "我们的世界", ""),
        ("t5-small", "ACGT", ""),
        ("t5-small", "=+*-", "\x01" * 50_000 + "x"),
        ("t5-small", "ACGT", "𓀀" * 10_000),
        ("bert-base-uncased", "=+*-", "\x01" * 50_000 + "x"),
        ("bert-base-uncased", ["a ", "b "], " " * 50_000 + "x"),
    ],
    ids=range(7),
)
@pytest.mark.parametrize("stride", [0, 150, 297])
def test_tokenized_bytes_are_proportional_to_output(model, alphabet, suffix, stride, job_sizes):
    tokenizer = load_shared_model(model)[0]
    text = "".join(random.Random(0).choices(alphabet, k=1500)) + suffix

    texts = get_chunk_texts(tokenizer, text, max_length=300, stride=stride)
    input_bytes, output_bytes = len(text.encode()), len("".join(texts).encode())
    assert input_bytes <= sum(job_sizes) <= 7 * (input_bytes + output_bytes)


def test_supervisor_cancels_chunking_with_large_stride(job_sizes):
    text = "".join(random.Random(0).choices("ACGT", k=32_000))

    def cancel_after_one_megabyte(_):
        if sum(job_sizes) > 1 << 20:
            raise TimeoutError

    gpt2 = load_shared_model("gpt2")[0]
    token = supervisor.set(cancel_after_one_megabyte)
    try:
        with pytest.raises(TimeoutError):
            gpt2.locate_chunks(text, max_length=8000, stride=7999)
    finally:
        supervisor.reset(token)
    assert sum(job_sizes) <= 2 << 20


@pytest.mark.parametrize("model", ["gpt2", "t5-small"])
@pytest.mark.parametrize(("max_length", "stride"), [(8, 0), (12, 5), (20, 12), (64, 16)])
def test_chunks_do_not_depend_on_the_batch(model, max_length, stride):
    tokenizer, rng = load_shared_model(model)[0], random.Random(0)
    words = [*WORDS, *("".join(rng.choices("ACGT", k=length)) for length in (40, 40, 300))]
    texts = [make_prose(rng, 200) for _ in range(100)]
    texts += [" ".join(rng.choices(words, k=100)) for _ in range(100)]
    texts += ["a b c d e f g h i j\n# Title one\nAntidisestablishmentarianism", "世界" * 40]
    options = {"max_length": max_length, "stride": stride}
    assert tokenizer.chunk(texts, **options) == [tokenizer.chunk(t, **options)[0] for t in texts]


def test_chunks_cover_a_long_text():
    gpt2, rng = load_shared_model("gpt2")[0], random.Random(0)
    texts = [make_prose(rng, 300) for _ in range(500)]
    (chunks,) = gpt2.chunk(long := "".join(texts), max_length=200)
    assert gpt2.count([c.text for c in chunks]).counts.tolist() == [c.count for c in chunks]
    assert "".join("".join(c.text for c in chunks).split()) == "".join(long.split())


def test_models_without_safe_boundaries(tmp_path):
    rng = random.Random(0)
    texts = [make_prose(rng, 120), "".join(rng.choices(UNSPACED, k=200))]
    reference = tokenizers.Tokenizer(tokenizers.models.BPE(unk_token="?"))
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=200, special_tokens=["?"], show_progress=False
    )
    reference.train_from_iterator(texts, trainer)
    check_chunks(load_on_kernels(reference, tmp_path)[0], texts, 20, 4)
    reference.pre_tokenizer = tokenizers.pre_tokenizers.UnicodeScripts()
    directory = save_tokenizer(reference, tmp_path)
    on_reference, _ = load_with_oracle(directory, max_reference_bytes=5000)
    assert on_reference.fallback_reason
    check_chunks(on_reference, texts, 20, 4)
    with pytest.raises(LimitError, match="over the limit of 5000"):
        on_reference.chunk("a" * 5001, max_length=20)


def test_error_names_the_text_in_a_later_group():
    texts = ["a b " * 100_000] * 3 + ["a", " a 🦀"]
    with pytest.raises(InvalidRequestError, match=r"texts\[4\]: the character at byte 3 takes"):
        load_shared_model("gpt2")[0].locate_chunks(texts, max_length=2)


@pytest.mark.bounds
@pytest.mark.parametrize("separator", ["\n\n", "\r\r", "\r\n\r\n", "\n \t\n", "\n\u3000\n"])
def test_paragraph_is_found_at_any_distance_before_the_limit(bert, separator):
    for line_count in range(1, 18):
        first, second = "a b\n" * (40 - line_count) + "c", "d e\n" * 30 + "f"
        assert get_chunk_texts(bert, first + separator + second, max_length=84) == [first, second]


def test_special_tokens_in_the_text(bert):
    assert bert.chunk("a [SEP] b")[0][0].count == 5
    assert bert.chunk("a [SEP] b", split_special_tokens=True)[0][0].count == 7
    assert [chunk.count for chunk in bert.chunk("a " * 600)[0]] == [512, 92]


def test_errors_name_the_cause(bert, tmp_path):
    for options, message in (
        ({"max_length": 2}, "more than the template's 2 tokens"),
        ({"max_length": 8, "stride": 6}, "lower stride"),
        ({"padding": True}, "padding: unknown field"),
    ):
        with pytest.raises(InvalidRequestError, match=message):
            bert.chunk("a", **options)
    with pytest.raises(InvalidRequestError, match=r"texts\[1\]: the character at byte 3 takes"):
        load_shared_model("gpt2")[0].chunk(["a", " a 🦀"], max_length=2)
    limited = Tokenizer.load(
        save_tokenizer(make_letter_tokenizer(), tmp_path), device="cpu", max_result_bytes=100_000
    )
    with pytest.raises(InvalidRequestError, match="max_length: required for"):
        limited.chunk("a")
    assert len(limited.chunk("a " * 5000, max_length=100)[0]) == 50
    with pytest.raises(LimitError, match="smaller stride"):
        limited.chunk("a " * 5000, max_length=100, stride=99)


def test_result_memory_stays_reserved_and_scratch_memory_is_released(bert):
    reservations, text = [], "a b c d e f g. " * 20_000
    token = supervisor.set(reservations.append)
    try:
        table = bert.locate_chunks(text, max_length=12, stride=5)
    finally:
        supervisor.reset(token)
    result_bytes = sum(array.nbytes for array in table if array is not table.data)
    assert result_bytes <= sum(reservations) <= 3 * result_bytes + 5 * len(text)
