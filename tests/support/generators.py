"""Seeded random texts, options and pipelines."""

import base64
import json
import random
from functools import cache

from tokenizers import AddedToken, Regex, Tokenizer, models, processors, trainers
from tokenizers import normalizers as norm
from tokenizers import pre_tokenizers as pre

from tests.support.data import get_model_source
from tests.support.oracle import ALL_OUTPUTS
from tokenport.loading.model import load_model
from tokenport.reference.components import VERSION
from tokenport.runtime.cache import get_cache_directory, load_or_build_file

_FRAGMENTS = [
    *("the", "The", "cat", "cats", "sun", "flower", "gadget", "ABC", "aa", "ab", "ba"),
    *("'s", "'LL", "'t", "don't", "x", "1", "23", "4567"),
    *"aabbcsstAB",
    *[" "] * 14,
    *[
        "  ",
        "\n",
        "\n",
        "\r\n",
        "\r",
        "\t",
        "\u00a0",
        "\u3000",
        "\u2028",
        "\x0b",
        "\x00",
        "\x01",
        "\x04",
    ],
    *".,!-_'<>/=|#$",
    *"éÉßİıſǅΣяЖд漢字かｶﾞ한ᄒ\u1161\u11abकष्ि\u093cำ้م\u0600ﬁ™½Ａ²ﷺ▁Ġ€😀👩\U00013000",
    *"\u0301\u0323\u0338\u0344\u200d\u200b\ufe0f\ufeff\ufffd\u00ad\u0f73\u09be\u09c7",
]
_ADDED_TOKENS = [
    "ABC",
    "B",
    "sun",
    "sunflower",
    "<s>",
    "</s>",
    "gadget",
    "a b",
    "  ",
    "\n",
    "é",
    "漢",
    "x!",
    "'s",
]
_PATTERNS = [
    r"\s+",
    r" {2,}",
    r"\d{1,3}",
    r"[ab]+|c",
    r"a(?!b)|\s+$",
    r"(?i:'s|'ll)|\p{L}+",
    r" ?\p{L}++|\s+(?!\S)",
    r"ab|abc|\n",
    r"[^\s\p{L}]+?[.!]",
    r"\p{Lu}?\p{Ll}+|\p{M}",
]
_BEHAVIORS = ["removed", "isolated", "merged_with_previous", "merged_with_next", "contiguous"]


def generate_text(rng, extra=(), max_fragments=30):
    pool = [*_FRAGMENTS, *extra, *extra]
    if rng.random() < 0.5:  # A small alphabet makes each pair frequent.
        pool = [" ", *rng.sample(pool, 5)]
    fragments = rng.choices(pool, k=rng.randrange(max_fragments))
    if rng.random() < 0.1:
        fragments.insert(
            rng.randrange(len(fragments) + 1),
            chr(rng.choice([rng.randrange(0xD800), rng.randrange(0xE000, 0x20000)])),
        )
    return "".join(fragments)


def generate_call(rng, oracle):
    """Texts, pairs and options that are valid together."""

    def generate_unshifted_text(max_fragments):
        candidates = (generate_text(rng, max_fragments=max_fragments) for _ in range(100))
        return next(text for text in candidates if not oracle.shifts_offsets(text))

    count, is_pair, as_words = rng.choice([0, 1, 2, 7, 40]), rng.random() < 0.5, rng.random() < 0.15
    options = {name: rng.random() < 0.6 for name in ALL_OUTPUTS}
    options |= {
        "add_special_tokens": rng.random() < 0.8,
        "return_attention_mask": rng.random() < 0.8,
        "dtype": rng.choice(["int32", "int64"]),
        "offset_unit": "char" if as_words else rng.choice(["char", "byte", "utf16"]),
        "is_split_into_words": as_words,
        "padding": rng.choice([False, True]),
        "padding_side": rng.choice(["left", "right"]),
        "truncation_side": rng.choice(["left", "right"]),
        "pad_token_id": 7,
    }
    max_lengths = [60, 60]
    if rng.random() < 0.75:
        strategy = rng.choice(
            [True, "only_first", "only_second"] if is_pair else [True, "only_first"]
        )
        options |= {"truncation": strategy, "max_length": rng.randrange(8, 40)}
        if is_pair and strategy is not True:
            max_lengths[strategy == "only_first"] = 3
            options["max_length"] += 120
            max_lengths[strategy != "only_first"] = 200
        if rng.random() < 0.5 and (strategy is not True or not is_pair):
            options |= {"return_overflowing_tokens": True, "stride": rng.randrange(3)}
        if rng.random() < 0.3:
            options["padding"] = "max_length"
    elif options["padding"]:
        options["pad_to_multiple_of"] = rng.choice([1, 8])

    def generate_input(max_fragments):
        if not as_words:
            return generate_unshifted_text(max_fragments)
        return [generate_unshifted_text(3) for _ in range(rng.randrange(max_fragments // 2 + 1))]

    texts = [generate_input(max_lengths[0]) for _ in range(count)]
    pairs = [generate_input(max_lengths[1]) for _ in range(count)] if is_pair else None
    return texts, pairs, options


@cache
def _load_charsmap():
    config = load_model(get_model_source("t5-small")).reference.pipeline_config
    return base64.b64decode(config["normalizer"]["precompiled_charsmap"])


def _generate_pattern(rng):
    return (
        Regex(rng.choice(_PATTERNS)) if rng.random() < 0.7 else rng.choice([" ", "ab", "a", "\n"])
    )


def _generate_normalizer(rng):
    def generate_flag():
        return rng.random() < 0.6

    return rng.choice(
        [
            *(
                norm.NFC,
                norm.NFD,
                norm.NFKC,
                norm.NFKD,
                norm.Lowercase,
                norm.StripAccents,
                norm.Nmt,
            ),
            lambda: norm.BertNormalizer(True, True, rng.choice([None, False]), generate_flag()),
            lambda: norm.Strip(generate_flag(), generate_flag()),
            lambda: norm.Prepend(rng.choice(["▁", " ", "ab"])),
            lambda: norm.Replace(_generate_pattern(rng), rng.choice(["", " ", "▁", "ba"])),
            lambda: norm.Replace(" ", "▁"),
        ]
    )()


def _generate_pre_tokenizer(rng):
    return rng.choice(
        [
            *(pre.BertPreTokenizer, pre.Whitespace, pre.WhitespaceSplit),
            lambda: pre.Digits(rng.random() < 0.5),
            lambda: pre.Punctuation(rng.choice(_BEHAVIORS)),
            lambda: pre.CharDelimiterSplit(rng.choice(" a-")),
            *[lambda: pre.Split(_generate_pattern(rng), rng.choice(_BEHAVIORS), rng.random() < 0.3)]
            * 3,
            *[
                lambda: pre.Metaspace(
                    "▁", rng.choice(["always", "first", "never"]), rng.random() < 0.5
                )
            ]
            * 3,
        ]
    )()


def _train_model(rng, tokenizer, model_type, byte_level):
    common = {
        "vocab_size": 400 + 256 * byte_level,
        "show_progress": False,
        "special_tokens": ["<unk>"],
    }
    if model_type == "BPE":
        affixes = rng.choice(
            [{}, {}, {}, {"continuing_subword_prefix": "##"}, {"end_of_word_suffix": "</w>"}]
        )
        alphabet = pre.ByteLevel.alphabet() if byte_level and rng.random() < 0.7 else []
        trainer = trainers.BpeTrainer(**common, **affixes, initial_alphabet=alphabet)
    else:
        trainer = getattr(trainers, f"{model_type}Trainer")(
            **common, **({"unk_token": "<unk>"} if model_type == "Unigram" else {})
        )
    tokenizer.train_from_iterator(
        [generate_text(rng) for _ in range(rng.choice([20, 300]))], trainer
    )

    config = json.loads(tokenizer.to_str())
    model = config["model"]
    byte_tokens = [f"<0x{byte:02X}>" for byte in range(rng.choice([256, 256, 0xD0]))]
    has_byte_fallback = not byte_level and rng.random() < 0.4
    if model_type == "BPE":
        model |= {"fuse_unk": rng.random() < 0.5, "ignore_merges": rng.random() < 0.3}
        model["unk_token"] = None if byte_level or rng.random() < 0.2 else "<unk>"
        if has_byte_fallback and not affixes:
            model["vocab"] |= {
                token: token_id for token_id, token in enumerate(byte_tokens, len(model["vocab"]))
            }
            model["byte_fallback"] = True
        if rng.random() < 0.3:  # Ranks need not follow the order in which tokens are built.
            rng.shuffle(model["merges"])
    elif model_type == "Unigram":
        model["vocab"] = [
            [token, round(score, rng.choice([0, 9]))] for token, score in model["vocab"]
        ]
        model["vocab"] += [[token, 0.0] for token in byte_tokens]
        model["byte_fallback"] = has_byte_fallback
    else:
        model["unk_token"] = "<unk>"
    if model_type == "WordPiece":
        model["max_input_chars_per_word"] = rng.choice([6, 100])
    return Tokenizer.from_str(json.dumps(config))


def generate_pipeline(seed):
    """A tokenizer with a small trained vocabulary, and texts for it.

    Training breaks ties randomly, so the result is cached. That makes a failure reproducible, and
    lets the run with bounds checks reuse the compiled tables.
    """
    file = get_cache_directory("test-pipelines", __file__, VERSION) / str(seed)
    content, texts = load_or_build_file(file, lambda: _build_pipeline(seed))
    return Tokenizer.from_str(content), texts


def _build_pipeline(seed):
    rng = random.Random(seed)
    model_type = rng.choice(["BPE", "BPE", "BPE", "WordPiece", "Unigram", "WordLevel"])
    byte_level = model_type == "BPE" and rng.random() < 0.5
    tokenizer = Tokenizer(getattr(models, model_type)())
    normalizers = [_generate_normalizer(rng) for _ in range(rng.randrange(4))]
    if rng.random() < 0.15:
        normalizers.insert(0, norm.Precompiled(_load_charsmap()))
    tokenizer.normalizer = norm.Sequence(normalizers)
    splitters = [_generate_pre_tokenizer(rng) for _ in range(rng.randrange(3))]
    if byte_level:
        splitters.append(
            pre.ByteLevel(add_prefix_space=rng.random() < 0.4, use_regex=rng.random() < 0.7)
        )
    elif seed % 6 == 5:
        byte_mapping = pre.ByteLevel(
            add_prefix_space=rng.random() < 0.4, use_regex=rng.random() < 0.7
        )
        splitters.insert(rng.randrange(len(splitters) + 1), byte_mapping)
    tokenizer.pre_tokenizer = pre.Sequence(splitters)
    tokenizer = _train_model(rng, tokenizer, model_type, byte_level)
    if byte_level:
        tokenizer.post_processor = processors.ByteLevel(
            add_prefix_space=rng.random() < 0.5, trim_offsets=rng.random() < 0.7
        )

    added = rng.sample(_ADDED_TOKENS, rng.choice([0, 1, 4]))
    # The reference panics on a token that is normalized to nothing.
    added = [text for text in added if tokenizer.normalizer.normalize_str(text)]
    flags = ("single_word", "lstrip", "rstrip", "normalized", "special")
    tokenizer.add_tokens(
        [AddedToken(text, **{flag: rng.random() < 0.3 for flag in flags}) for text in added]
    )
    return tokenizer.to_str(), [generate_text(rng, [*added, "<unk>"]) for _ in range(300)]
