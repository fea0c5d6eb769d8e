"""The CPU's batched kernels and memo passes equal the reference, and are actually used."""

import base64
import contextvars
import gc
import itertools
import json
import random
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
from sentencepiece import SentencePieceNormalizer
from sentencepiece.sentencepiece_model_pb2 import NormalizerSpec
from tokenizers import AddedToken, Regex, models, normalizers, pre_tokenizers, processors, trainers
from tokenizers import Tokenizer as ReferenceTokenizer

from tests.library.compiler.test_boundaries import (
    CASED_WORD_PATTERN,
    NON_WORD_PATTERN,
    WORD_PATTERN,
)
from tests.support.data import TEST_FRACTION, get_model_source
from tests.support.generators import generate_text
from tests.support.loading import (
    copy_reference,
    load_on_kernels,
    load_shared_model,
    load_with_oracle,
)
from tests.support.oracle import assert_batches_equal, assert_matches_oracle, assert_texts_exact
from tokenport import Tokenizer
from tokenport.engines.cpu.block import TEXT_BLOCK_BYTES
from tokenport.engines.cpu.scan import TILE_BYTES
from tokenport.engines.cpu.workspace import idle_workspaces
from tokenport.kernels.batched import MAX_RUN_LENGTH, NEEDS_ADDED_TOKEN_CHECK
from tokenport.kernels.normalizers.precompiled import BARRIER
from tokenport.loading.conversion.builders import build_replace
from tokenport.loading.conversion.charsmap import build_normalizers
from tokenport.runtime.supervision import supervisor

pytestmark = pytest.mark.bounds


def train_bpe(rng):
    """Pipelines like those of language models, with a small vocabulary."""
    reference, byte_level = ReferenceTokenizer(models.BPE()), rng.random() < 0.7
    if byte_level:
        pattern = Regex(rng.choice([WORD_PATTERN, CASED_WORD_PATTERN]) + NON_WORD_PATTERN)
        splits = [pre_tokenizers.Split(pattern, "isolated")] * rng.randrange(2)
        last = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=not splits)
        reference.pre_tokenizer = pre_tokenizers.Sequence([*splits, last])
        reference.post_processor = processors.ByteLevel(trim_offsets=rng.random() < 0.5)
    else:
        reference.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    if form := rng.choice([None, "NFC", "NFKC", "Lowercase"]):
        reference.normalizer = getattr(normalizers, form)()
    alphabet = pre_tokenizers.ByteLevel.alphabet() * byte_level
    trainer = trainers.BpeTrainer(vocab_size=900, initial_alphabet=alphabet, show_progress=False)
    reference.train_from_iterator([generate_text(rng) for _ in range(300)], trainer)
    model = json.loads(reference.to_str())["model"]
    vocabulary, merges = model["vocab"], list(map(tuple, model["merges"]))
    if not byte_level:
        vocabulary |= {f"<0x{byte:02X}>": len(vocabulary) + byte for byte in range(256)}
    merges = [merge for merge in merges if rng.random() < 0.95]
    reference.model = models.BPE(
        vocabulary, merges, byte_fallback=not byte_level, ignore_merges=rng.random() < 0.5
    )
    return reference


def train_unigram(rng, is_converted):
    """SentencePiece's layouts, with scores so coarse that many paths tie, and unknown characters.

    `is_converted` selects the layout that a `.model` file gets.
    """
    reference, drops_whitespace = ReferenceTokenizer(models.Unigram()), rng.random() < 0.5
    space_normalizers = [normalizers.Strip(left=False), normalizers.Replace(Regex(" {2,}"), " ")]
    precompiled = load_shared_model("t5-small")[0].reference.normalizer
    scheme = "always" if drops_whitespace else rng.choice(["always", "first", "never"])
    splitters = [pre_tokenizers.WhitespaceSplit()] * drops_whitespace
    splitters.append(pre_tokenizers.Metaspace(prepend_scheme=scheme))
    last_normalizers = space_normalizers[rng.randrange(3) :]
    if is_converted:
        last_normalizers = [normalizers.NFKC()]
        splitters = [
            pre_tokenizers.Split(Regex(" +"), "removed"),
            pre_tokenizers.Metaspace(split=False),
            pre_tokenizers.Split(Regex("t(?=h)"), "merged_with_previous"),
        ]
    reference.normalizer = normalizers.Sequence([precompiled, *last_normalizers])
    reference.pre_tokenizer = pre_tokenizers.Sequence(splitters)
    trainer = trainers.UnigramTrainer(
        vocab_size=400, unk_token="<unk>", special_tokens=["<unk>"], show_progress=False
    )
    reference.train_from_iterator([generate_text(rng) for _ in range(300)], trainer)
    vocabulary = json.loads(reference.to_str())["model"]["vocab"]
    alphabet = sorted({char for token, _ in vocabulary for char in token} - set("▁<unk>"))
    removed = set(rng.sample(alphabet, len(alphabet) // 4))
    vocabulary = [(token, round(score)) for token, score in vocabulary if removed.isdisjoint(token)]
    reference.model = models.Unigram(vocabulary, 0)
    return reference


def train_wordpiece(rng):
    """BERT's pipeline with random flags, and a vocabulary that lacks some characters."""
    reference = ReferenceTokenizer(models.WordPiece(max_input_chars_per_word=rng.choice([6, 100])))
    reference.normalizer = normalizers.BertNormalizer(*(rng.random() < 0.7 for _ in range(4)))
    reference.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    trainer = trainers.WordPieceTrainer(
        vocab_size=500, limit_alphabet=90, special_tokens=["[UNK]"], show_progress=False
    )
    reference.train_from_iterator([generate_text(rng) for _ in range(300)], trainer)
    return reference


@pytest.mark.parametrize("seed", range(max(12, int(260 * TEST_FRACTION))))
def test_batched_kernels_equal_the_reference_on_random_models(seed, tmp_path):
    rng = random.Random(seed)
    unigram = partial(train_unigram, is_converted=seed % 12 == 6)
    reference = (train_bpe, train_bpe, unigram, train_wordpiece)[seed % 4](rng)
    added = rng.sample(["<|x|>", "a b", "the cat", "é", "漢字", "Ab", "s'", "x\n"], 3)
    reference.add_tokens([AddedToken(text, normalized=rng.random() < 0.5) for text in added])
    tokenizer, oracle = load_on_kernels(reference, tmp_path)
    assert tokenizer._engines.host.engine.compiled.batched is not None
    texts = [generate_text(rng, added, max_fragments=60) for _ in range(400)]
    assert_texts_exact(
        tokenizer, oracle, texts, offset_unit=("char", "byte", "utf16")[seed // 4 % 3]
    )


@pytest.mark.parametrize("model", ["bert-base-uncased", "roberta-base"])
def test_added_phrases_forbid_only_the_boundaries_inside_them(model, tmp_path):
    rng, words = random.Random(0), ["a", "of", "new", "york", "cafe", "café", "times", "e", "x"]
    reference = copy_reference(model)
    phrases = [" ".join(pair) for pair in itertools.product(words, repeat=2)]
    reference.add_tokens(rng.sample(phrases, 12))
    reference.add_tokens(["new york times", AddedToken("of\tnew", single_word=True)])
    tokenizer, oracle = load_on_kernels(reference, tmp_path)
    pool = [*words, "New", "YORK", "\u0301", "\x00", "\t", "\n", "  ", *[" "] * 12]
    assert_texts_exact(tokenizer, oracle, ["".join(rng.choices(pool, k=40)) for _ in range(1000)])

    before = tokenizer.usage().memo_lookups
    tokenizer.encode("many other words yellow crew " * 100)
    assert tokenizer.usage().memo_lookups - before >= 500


@pytest.mark.parametrize("model", ["roberta-base", "t5-small"])
def test_added_token_is_found_at_the_end_of_a_block_or_text(model, tmp_path):
    tokens = ["~", "é", "two words", AddedToken("<gap>", lstrip=True, rstrip=True)]
    reference = copy_reference(model)
    reference.add_special_tokens(tokens)
    tokenizer, oracle = load_on_kernels(reference, tmp_path)
    # The reference is slow on a whole block, so a first text that it does not see fills most of it.
    first_text = ("ab " * TEXT_BLOCK_BYTES)[: TEXT_BLOCK_BYTES - 100]
    for token in map(str, tokens):
        for filler, length in itertools.product(("ab  cd ", "ab"), range(98 - len(token), 103)):
            text = (filler * length)[:length] + token + " end" * (length % 2)
            actual = tokenizer.encode([first_text, text]).rows()[1]
            assert np.array_equal(actual, oracle.encode([text])["input_ids"])
        for length in range(TEXT_BLOCK_BYTES - 2, TEXT_BLOCK_BYTES + 2):  # One segment fills it.
            text = ("ab" * length)[:length] + token + " end" * (length % 2)
            assert_matches_oracle(tokenizer, oracle, [text])
        assert_matches_oracle(tokenizer, oracle, ["a" + token, "b"])


def test_unigram_is_exact_with_several_words_in_a_segment(tmp_path):
    """After two Precompiled normalizers, no boundary is safe between a mark and a space."""
    rng, reference = random.Random(0), copy_reference("t5-small")
    reference.normalizer = normalizers.Sequence([reference.normalizer] * 2)
    tokenizer, oracle = load_on_kernels(reference, tmp_path)
    pool = ["the", "x", "ª", "Ａ", "漢", "कि", "ि", "\u200c", "\n", "\xa0", *" " * 4]
    assert_texts_exact(tokenizer, oracle, ["".join(rng.choices(pool, k=9)) for _ in range(3000)])


@pytest.mark.parametrize("keeps_barriers", [False, True])
def test_unigram_is_exact_with_the_normalizers_of_a_model_file(keeps_barriers, tmp_path):
    rng, config = random.Random(0), json.loads(copy_reference("t5-small").to_str())
    steps = build_normalizers(base64.b64decode(config["normalizer"]["precompiled_charsmap"]))
    if keeps_barriers:
        steps.insert(-1, build_replace(BARRIER, "z"))
    config["model"]["vocab"] += [[token, -9.0] for token in (*"กुक्ِّู่้", "ก่", "क्क")]
    config["normalizer"] = {"type": "Sequence", "normalizers": steps}
    tokenizer, oracle = load_on_kernels(ReferenceTokenizer.from_str(json.dumps(config)), tmp_path)
    pool = [*"กกककुे््ِّู่่้ำeeéª，Ａ～\u0301\u0323\u200b\u200c\ufe0f\x01\n   ", "<pad> "]
    texts = ["".join(rng.choices(pool, k=6)) for _ in range(4000)]
    # A leading mark shifts the reference's offsets.
    assert_matches_oracle(tokenizer, oracle, texts)
    assert_texts_exact(tokenizer, oracle, [rng.choice("e ก") + text for text in texts])

    scratch = idle_workspaces[-1].value.pending.scratch
    scratch[:] = 0
    tokenizer.encode("xกู่ก，क्कx")
    assert scratch.any() == keeps_barriers


def build_precompiled(rules):
    spec = SentencePieceNormalizer(norm_map=list(rules.items())).serialized_normalizer_spec()
    return normalizers.Precompiled(NormalizerSpec.FromString(spec).precompiled_charsmap)


@pytest.mark.parametrize(
    ("steps", "text", "expected"),
    [
        ([(Regex(" {2,}"), " "), (" ", "z")], "a  b", "▁azb"),
        ([normalizers.Strip(), (" ", "z"), ("c", " ")], "acb ", "▁a▁b"),
        ([normalizers.NFD(), ("\u0316", " ")], "a \u0317b\u0301\u0316c", "▁a▁\u0317b▁\u0301c"),
        ([{"q": " "}, ("\u0316", " ")], "a q\u0316\u0317b", "▁a▁b"),
        (
            [
                (BARRIER, "q"),
                {"\u0316": f"{BARRIER}\u0316{BARRIER}"},
                (BARRIER, "z"),
                ("q", BARRIER),
                {BARRIER: ""},
            ],
            "a b\u0316",
            "▁a▁bz\u0316z",
        ),
    ],
    ids=["collapsed-space", "stripped-space", "reordered-mark", "short-grapheme", "barrier"],
)
def test_unigram_is_exact_if_a_later_stage_replaces_a_character(steps, text, expected, tmp_path):
    """In `steps`, a tuple is a Replace normalizer, and a dictionary is a Precompiled one."""
    builders = {tuple: lambda step: normalizers.Replace(*step), dict: build_precompiled}
    tokens = ["<unk>", *"▁abcz\u0301\u0317\u0316"]
    reference = ReferenceTokenizer(models.Unigram([(token, -1.0) for token in tokens], 0))
    reference.normalizer = normalizers.Sequence(
        [builders[type(step)](step) if type(step) in builders else step for step in steps]
    )
    splitters = [pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace()]
    reference.pre_tokenizer = pre_tokenizers.Sequence(splitters)
    tokenizer, oracle = load_on_kernels(reference, tmp_path)
    assert oracle.reference.encode(text).tokens == list(expected)
    assert_texts_exact(tokenizer, oracle, [text])


@pytest.mark.parametrize("model", ["roberta-base", "bert-base-uncased", "gpt-oss"])
def test_vector_classification_equals_the_table_of_byte_pairs(model):
    """A missing flag would only lose a boundary, so no comparison of tokens would detect it."""
    tokenizer = load_shared_model(model)[0]
    scan, chars = tokenizer._engines.host.engine.compiled.scan, [*map(chr, range(128)), *"é’漢😀"]
    text = "".join(map("".join, itertools.product(chars, repeat=2)))
    tokenizer.encode(text)
    data = np.frombuffer(text.encode(), np.uint8).astype(int)
    expected = scan.byte_pairs[data[:-1] | (data[1:] << 8)]
    flags = idle_workspaces[-1].value.boundary_flags[TILE_BYTES:][: len(expected)]
    assert len(scan.nibble_tables)
    assert np.array_equal(flags, expected | (flags & NEEDS_ADDED_TOKEN_CHECK))


def test_probe_finds_inserted_entries():
    """Only the probe hashes in vectors, and `look_up_pending` would hide a mismatch."""
    tokenizer, text = load_shared_model("roberta-base")[0], " zqx déjà " + "=" * 14
    tokenizer.encode(text)
    tokenizer.encode(text)
    # Nothing is pending, so the list starts with its sentinel: the segment count.
    assert idle_workspaces[-1].value.pending.segment_indexes[0] == 3


@pytest.mark.parametrize(
    ("model", "words"),
    [
        ("roberta-base", " déjà Straße, and так: f(x) = 'r 12;" + " " + "=" * 44),
        ("t5-small", " déjà Straße, and так: f(x) = 'r 12;"),
        ("bert-base-uncased", " déjà Straße and так 12 हिंदी"),
    ],
)
def test_ordinary_words_never_reach_the_general_pipeline(model, words):
    tokenizer = Tokenizer.load(get_model_source(model), device="cpu", memo_bytes=0)
    tokenizer.encode("")
    scratch = idle_workspaces[-1].value.pending.scratch
    for text, is_fallback in ((" 😀", True), (words, False)):
        scratch[:] = 0
        tokenizer.encode(text)
        assert scratch.any() == is_fallback


@pytest.mark.parametrize("model", ["roberta-base", "t5-small"])
def test_memo_distinguishes_lengths_and_flags_in_one_slot(model):
    """All keys share a few slots. U+10FFFF starts with 0xF4, which also pads some keys."""
    tokenizer, oracle = load_with_oracle(get_model_source(model), memo_bytes=1 << 12)
    words = [" " + "a" * length + end for length in range(34) for end in ("", "\0", "\U0010ffff")]
    texts = [*words, "".join(words), " <pad> a", "<pad> <pad>"]
    for unit, split in itertools.product(("char", "byte", "utf16"), (False, True)):
        assert_texts_exact(tokenizer, oracle, texts, offset_unit=unit, split_special_tokens=split)


def test_bpe_is_exact_for_runs_of_every_length():
    """Without a memo, each batch finds the previous one's symbols and ranks in its arrays."""
    tokenizer, oracle = load_with_oracle(get_model_source("roberta-base"), memo_bytes=0)
    rng, lengths = random.Random(0), range(1, MAX_RUN_LENGTH + 4)
    for alphabet in ("=", "ae", "-=*", " ", "оае", "eé"):
        texts = ["x " + "".join(rng.choices(alphabet, k=length)) for length in lengths]
        assert_texts_exact(tokenizer, oracle, rng.sample(texts, len(texts)))


def test_memo_compares_all_bytes_of_long_segments():
    tokenizer, oracle = load_shared_model("roberta-base")
    middles = ["".join(letters) for letters in itertools.product("ab", repeat=3)]
    texts = ["x" * 40 + middle + "y" * 40 for middle in middles] + ["-" * n for n in range(25, 140)]
    assert_matches_oracle(tokenizer, oracle, texts)
    assert_matches_oracle(tokenizer, oracle, texts)
    before = tokenizer.usage().memo_misses
    assert_matches_oracle(tokenizer, oracle, ["-" * 100])
    assert tokenizer.usage().memo_misses == before


def test_results_are_exact_while_threads_overwrite_memo_slots():
    """The memo is so small that all slots and the spill ring are constantly overwritten."""
    rng, oracle = random.Random(0), load_shared_model("roberta-base")[1]
    words = ["".join(rng.choices("aeqzяж漢", k=rng.choice([2, 4, 9, 20]))) for _ in range(150)]
    texts = [" ".join(rng.choices(words, k=8000)) for _ in range(4)]
    expected = [oracle.encode([text]) for text in texts]
    tokenizer = Tokenizer.load(get_model_source("roberta-base"), device="cpu", memo_bytes=1 << 13)

    def encode_repeatedly(index):
        for _ in range(60):
            assert_batches_equal(tokenizer.encode([texts[index]]), expected[index])

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(encode_repeatedly, range(4)))


def test_deleted_tokenizer_frees_its_memo_without_garbage_collection():
    gc.disable()
    try:
        tokenizer = Tokenizer.load(get_model_source("roberta-base"), device="cpu", threads=2)
        tokenizer.encode(["a b"])
        tokenizer.encode(["a b " * 100_000])
        slots = weakref.ref(tokenizer._engines.host.engine.get_setup(0, False).value.memo.slots)
        del tokenizer
        assert slots() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("text", ["a b " * 1_000_000, "ab" * 300_000], ids=["words", "unbroken"])
def test_scratch_memory_is_reserved_and_released(text):
    tokenizer, size_changes = load_shared_model("roberta-base")[0], []
    context = contextvars.copy_context()
    context.run(supervisor.set, size_changes.append)
    batch = context.run(tokenizer.encode, text, add_special_tokens=False)
    result_bytes = sum(array.nbytes for array in batch.values())
    assert 0.9 * result_bytes < sum(size_changes) < 1.1 * result_bytes
    assert min(size_changes) < -len(text) // 100
