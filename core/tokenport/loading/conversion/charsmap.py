"""Builds normalizers with which the reference applies a charsmap as SentencePiece does.

SentencePiece applies the longest matching rule. The reference's Precompiled normalizer applies the
shortest, drops the rest of a short grapheme, and never composes a long one, such as decomposed
Hangul. The default rules are NFKC's, so an NFKC step can compose first. But NFKC also reorders
marks and recomposes letters, which the rules do not. Barriers prevent that: control characters that
are inserted before the NFKC step, and that the rules delete afterwards.
"""

import base64
import unicodedata
from collections.abc import Iterator
from functools import partial
from typing import Any

from tokenport.errors import LoadError
from tokenport.kernels.normalizers.precompiled import BARRIER
from tokenport.loading.config_files import Config
from tokenport.loading.conversion.builders import build_replace
from tokenport.runtime.extras import require_extra

# Follows a mark of the combining class "above", so that no mark of a lower class is reordered
# before it. It is removed if the next mark is also "above".
_ABOVE_BARRIER, _ABOVE_CLASS = "\x03", 230
# The one character that NFKC changes and the rules do not, and its placeholder during NFKC.
_TILDE, _TILDE_PLACEHOLDER = "～", "\x02"
_EMOJI_SELECTOR = "\ufe0f"
_to_nfc, _to_nfd = partial(unicodedata.normalize, "NFC"), partial(unicodedata.normalize, "NFD")


def build_normalizers(charsmap: bytes) -> list[Config]:
    if not charsmap:
        return []
    with require_extra("formats", "Reading SentencePiece's normalization rules"):
        from sentencepiece import SentencePieceNormalizer, set_min_log_level
        from sentencepiece.sentencepiece_model_pb2 import ModelProto, NormalizerSpec
    proto = ModelProto(normalizer_spec=NormalizerSpec(precompiled_charsmap=charsmap))
    flags = "add_dummy_prefix", "escape_whitespaces", "remove_extra_whitespaces"
    try:
        # The replacements follow a trie of this size. The reference panics if they are not UTF-8.
        charsmap[4 + int.from_bytes(charsmap[:4], "little") :].decode()
        options: Config = dict.fromkeys(flags, False)
        if not _is_nfkc(SentencePieceNormalizer(model_proto=proto.SerializeToString(), **options)):
            return [_build_precompiled(charsmap)]
    except (RuntimeError, UnicodeDecodeError):
        raise LoadError("its normalization rules are corrupt") from None
    set_min_log_level(1)  # Silences its log messages about building the trie.
    spec = SentencePieceNormalizer(norm_map=_build_barrier_rules()).serialized_normalizer_spec()
    return [
        _build_precompiled(NormalizerSpec.FromString(spec).precompiled_charsmap),
        build_replace(rf"{_ABOVE_BARRIER}(?=[\x{{300}}-\x{{314}}\x{{342}}\x{{345}}])", "", "Regex"),
        {"type": "NFKC"},
        build_replace(_TILDE_PLACEHOLDER, _TILDE),
        _build_precompiled(charsmap),
    ]


def _build_precompiled(charsmap: bytes) -> Config:
    return {"type": "Precompiled", "precompiled_charsmap": base64.b64encode(charsmap).decode()}


def _is_nfkc(normalizer: Any) -> bool:
    """Whether `normalizer` subsumes NFKC, keeps `_TILDE` and deletes the control characters."""
    # Every release of the rules covers Unicode 3.2.
    forms = ((char, unicodedata.ucd_3_2_0.normalize("NFKC", char)) for char in _iterate_bmp())
    samples = {char: form for char, form in forms if form != char and char != _TILDE}
    samples |= {BARRIER: "", _ABOVE_BARRIER: "", _TILDE_PLACEHOLDER: "", "e\u0301": "é"}
    normalize, pairs = normalizer.normalize, samples.items()
    return normalize(_TILDE) == _TILDE and all(normalize(a) == normalize(b) for a, b in pairs)


def _build_barrier_rules() -> list[tuple[str, str]]:
    """The replacements that insert barriers wherever NFKC would differ from the default rules."""
    composed = [char for char in _iterate_bmp() if char == _to_nfc(char) != _to_nfd(char)]
    composing = {mark for char in composed for mark in _to_nfd(char)[1:]}
    marks = [c for c in _iterate_bmp() if unicodedata.combining(c) and c == _to_nfc(c)]
    rules = {mark: f"{BARRIER}{mark}{BARRIER}" for mark in marks if mark not in composing}
    accents = [mark for mark in marks if mark in composing and mark < "\u0800"]
    above = (mark for mark in accents if unicodedata.combining(mark) == _ABOVE_CLASS)
    rules |= {mark: mark + _ABOVE_BARRIER for mark in above}
    for letter in composed:
        if not unicodedata.combining(letter) and letter < "\u2000":
            changed = (mark for mark in accents if _to_nfc(letter + mark) != letter + mark)
            rules |= {letter + mark: f"{letter}{BARRIER}{mark}" for mark in changed}
    # Without a barrier, a rule for the previous letter would drop the selector.
    rules |= {_EMOJI_SELECTOR: BARRIER + _EMOJI_SELECTOR, _TILDE: _TILDE_PLACEHOLDER}
    return list((rules | {_TILDE_PLACEHOLDER: BARRIER, _ABOVE_BARRIER: BARRIER}).items())


def _iterate_bmp() -> Iterator[str]:
    """The characters of the Basic Multilingual Plane, without NUL and the surrogates."""
    return map(chr, (*range(1, 0xD800), *range(0xE000, 0x10000)))
