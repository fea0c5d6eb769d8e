"""Compiles the `model` of a `tokenizer.json`, and selects the segments that seed the memo."""

from collections.abc import Mapping
from typing import Any, get_type_hints

import numpy as np

from tokenport.compiler import arrays
from tokenport.compiler.arrays import EMPTY_I32, EMPTY_I64, UnsupportedError
from tokenport.compiler.boundaries.rules import BoundaryRule
from tokenport.compiler.models.bpe import BYTE_TOKENS, CompiledBpe
from tokenport.compiler.models.byte_level import decode_token_text
from tokenport.jit import I32, I64, U8
from tokenport.kernels.memo import MAX_KEY_BYTES
from tokenport.kernels.models.wordpiece import CONTINUATION
from tokenport.kernels.tables import BPE, UNIGRAM, WORDLEVEL, WORDPIECE, BpeTables, ModelTables

_UNKNOWN_PENALTY, _MAX_SCORE = 10.0, 1e200
_EMPTY_VALUES = {I64: EMPTY_I64, I32: EMPTY_I32, U8: np.zeros(0, np.uint8), int: 0}
_EMPTY_BPE = BpeTables._make(_EMPTY_VALUES[hint] for hint in get_type_hints(BpeTables).values())
_EMPTY_MODEL = ModelTables(WORDLEVEL, -1, EMPTY_I32, EMPTY_I64, np.zeros(0), 0.0, 0, _EMPTY_BPE)
_ALPHABETS = (*range(0x80, 0x1400), *range(0x1780, 0x1800), *range(0x3000, 0x3100))


def get_token_ids(vocabulary: Any) -> dict[str, int]:
    """`vocabulary` is a model's `vocab`: the ids by token, or Unigram's list of scored tokens."""
    if isinstance(vocabulary, dict):
        return vocabulary
    return {token: token_id for token_id, (token, _) in enumerate(vocabulary)}


def compile_model(
    config: Mapping[str, Any], vocabulary: dict[str, int], byte_level: bool
) -> tuple[ModelTables, BoundaryRule, bool]:
    """The tables, the safe boundaries inside a pre-token, and whether the model can drop text.

    Only BPE has such boundaries. Unigram's sums of scores would round differently.
    """
    if not vocabulary or len(set(vocabulary.values())) < len(vocabulary):
        raise UnsupportedError("a vocabulary that is empty or gives one id to two tokens")
    if (model_type := config["type"]) == "BPE":
        bpe = CompiledBpe(config, byte_level)
        model = _EMPTY_MODEL._replace(model_type=BPE, bpe=bpe.tables)
        return model, bpe.derive_boundary_rule(), bpe.drops_text
    unknown = config["unk_id"] if model_type == "Unigram" else vocabulary.get(config["unk_token"])
    if unknown is None:
        raise UnsupportedError(f"{model_type} without an unknown token")
    if model_type == "WordPiece":
        trie = _build_wordpiece_trie(vocabulary, config["continuing_subword_prefix"])
        max_chars = min(config["max_input_chars_per_word"], 1 << 31)
        model = _EMPTY_MODEL._replace(model_type=WORDPIECE, trie=trie, max_word_chars=max_chars)
    else:
        model = _EMPTY_MODEL._replace(trie=arrays.build_trie(vocabulary))
    if model_type == "Unigram":
        fallbacks = vocabulary if config["byte_fallback"] else {}
        scores = np.array([score for _, score in config["vocab"]], np.float64)
        if np.abs(scores).max() > _MAX_SCORE:
            raise UnsupportedError(f"Unigram scores beyond ±{_MAX_SCORE}, whose sums may overflow")
        unknown_score = float(scores.min()) - _UNKNOWN_PENALTY
        model = model._replace(
            model_type=UNIGRAM,
            byte_ids=np.array([fallbacks.get(token, -1) for token in BYTE_TOKENS], np.int32),
            scores=np.append(scores, [unknown_score, -np.inf]),
            max_word_chars=max(1, *map(len, vocabulary)),
            unknown_score=unknown_score,
        )
    return model._replace(unknown_id=unknown), BoundaryRule.from_constant(False), False


def _build_wordpiece_trie(vocabulary: Mapping[str, int], prefix: str) -> I64:
    """A token with `prefix` has two keys: itself, and one with CONTINUATION for `prefix`."""
    continuing = {
        chr(CONTINUATION) + token.removeprefix(prefix): token_id
        for token, token_id in vocabulary.items()
        if token.startswith(prefix) and token != prefix
    }
    return arrays.build_trie({**vocabulary, **continuing})


def list_seed_segments(
    config: Mapping[str, Any], vocabulary: dict[str, int], byte_level: bool
) -> list[bytes]:
    """Probable segments by id, which is roughly by frequency. A wrong one wastes a memo slot."""
    prefix, suffix = config.get("continuing_subword_prefix"), config.get("end_of_word_suffix")
    includes_spaces = not (config["type"] in ("WordPiece", "WordLevel") or prefix or suffix)
    texts: list[str] = []
    for token in sorted(vocabulary, key=vocabulary.__getitem__):
        if (prefix and token.startswith(prefix)) or (suffix and not token.endswith(suffix)):
            continue
        stem = token.removesuffix(suffix or "")
        if text := decode_token_text(stem) if byte_level else stem.replace("\u2581", " "):
            texts += (text,) if includes_spaces else (" " + text, " " + text.capitalize(), text)
    # Text in a script that the vocabulary lacks often has a segment for each character.
    texts += (space + chr(code) for code in _ALPHABETS for space in ("", " "))
    return [data for data in dict.fromkeys(map(str.encode, texts)) if len(data) <= MAX_KEY_BYTES]
