"""Derives character properties by running the reference on every code point.

The reference mixes Unicode versions, so Python's `unicodedata` would give other results.
"""

import base64
import hashlib
import pickle
import struct
import unicodedata
import zlib
from collections.abc import Callable
from functools import partial, wraps
from typing import Any

import numpy as np

from tokenport.compiler.arrays import CODE_POINT_COUNT, Mask, build_mask, to_code_points
from tokenport.jit import I32
from tokenport.kernels.normalizers import precompiled
from tokenport.reference.components import VERSION, normalize_text, split_text
from tokenport.runtime.cache import get_cache_directory, load_or_build_file

SCALAR_VALUES = np.delete(np.arange(CODE_POINT_COUNT, dtype=np.int32), slice(0xD800, 0xE000))
# U+2603 SNOWMAN: no normalizer changes it, produces it, or acts across it.
_SEPARATOR = "\u2603"
_HANGUL_SYLLABLES = range(0xAC00, 0xD7A4)
_ACUTE, _JOINER, _EMOJI, _KA, _VIRAMA = "\u0301", "\u200d", "\u2122", "\u0915", "\u094d"
_JAMO = "\u1100\u1161\u11a8"  # A leading consonant, a vowel and a trailing consonant.


def cache_on_disk[T](build: Callable[..., T]) -> Callable[..., T]:
    """Caches the results of `build` on disk, by its arguments, which are strings or flags."""

    @wraps(build)
    def load_result(*args: str, **flags: bool) -> Any:
        digest = hashlib.sha256(repr((VERSION, args, flags)).encode()).hexdigest()
        directory = get_cache_directory("unicode", build.__code__.co_filename)
        path, run = directory / f"{build.__name__}-{digest[:32]}", partial(build, *args, **flags)
        data = load_or_build_file(path, lambda: zlib.compress(pickle.dumps(run()), 1))
        return pickle.loads(zlib.decompress(data))

    return load_result


def _join_all_chars() -> str:
    return SCALAR_VALUES.tobytes().decode("utf-32-le")


def _normalize_each(name: str, texts: list[str], **flags: bool) -> list[str]:
    return normalize_text({"type": name, **flags}, _SEPARATOR.join(texts)).split(_SEPARATOR)


@cache_on_disk
def find_changed_chars(name: str, **flags: bool) -> dict[int, str]:
    """The output of the normalizer `name` for each single character that it changes."""
    all_chars = _join_all_chars().replace(_SEPARATOR, "")
    changed: dict[int, str] = {}
    for start in range(0, len(all_chars), 1 << 15):
        chars = list(all_chars[start : start + (1 << 15)])
        results = zip(chars, _normalize_each(name, chars, **flags), strict=True)
        changed |= {ord(char): result for char, result in results if result != char}
    return changed


@cache_on_disk
def find_regex_chars(atom: str) -> Mask:
    """The characters that match `atom`, a regular expression for one character."""
    remover = {"type": "Replace", "pattern": {"Regex": f"(?:{atom})+"}, "content": ""}
    return ~build_mask(to_code_points(normalize_text(remover, _join_all_chars())))


def _split_all_chars(name: str, **fields: Any) -> list[I32]:
    spans = split_text({"type": name, **fields}, _join_all_chars())
    return [SCALAR_VALUES[start:end] for start, end in spans]


def _find_removed_chars(name: str, **fields: Any) -> Mask:
    return build_mask(SCALAR_VALUES) & ~build_mask(np.concatenate(_split_all_chars(name, **fields)))


@cache_on_disk
def find_whitespace() -> Mask:
    return _find_removed_chars("WhitespaceSplit")


@cache_on_disk
def find_punctuation() -> Mask:
    return _find_removed_chars("Punctuation", behavior="Removed")


@cache_on_disk
def find_digits() -> Mask:
    return build_mask(np.concatenate(_split_all_chars("Digits", individual_digits=False)[1::2]))


@cache_on_disk
def find_word_chars() -> Mask:
    runs = _split_all_chars("Whitespace")
    words = [run for run in runs if len(split_text({"type": "Whitespace"}, "a" + chr(run[0]))) == 1]
    return build_mask(np.concatenate(words))


# Unicode never changes a combining class or a composite. So in the next two functions, Python's
# newer tables give the candidates, and the reference's output shows which of them it has.
@cache_on_disk
def find_combining_classes() -> dict[int, int]:
    get_class = unicodedata.combining
    marks = list(filter(get_class, map(chr, range(CODE_POINT_COUNT))))
    # NFD swaps a known mark with U+0345 (the highest class) or with U+0334 (the lowest).
    texts = [f"\u0345{mark}" if get_class(mark) == 1 else f"{mark}\u0334" for mark in marks]
    results = zip(marks, texts, _normalize_each("NFD", texts), strict=True)
    return {ord(mark): get_class(mark) for mark, text, result in results if result != text}


@cache_on_disk
def find_composites() -> dict[tuple[int, int], int]:
    candidates = {}
    for code, parts in find_changed_chars("NFD").items():
        if code in _HANGUL_SYLLABLES:
            candidates[unicodedata.normalize("NFC", parts[:-1]) + parts[-1]] = code
        elif len(pair := unicodedata.decomposition(chr(code)).split()) == 2:
            candidates["".join(chr(int(part, 16)) for part in pair)] = code
    results = zip(candidates.items(), _normalize_each("NFC", list(candidates)), strict=True)
    return {(ord(pair[0]), ord(pair[1])): code for (pair, code), nfc in results if nfc == chr(code)}


def _count_graphemes(texts: list[str]) -> I32:
    """For each text: 1 per grapheme under six bytes, plus 1 per character of each longer one.

    Only a Precompiled normalizer exposes the reference's graphemes. This one maps every lead byte
    to "x". In its double array, the root's children start at 256 and share the value at 512.
    """
    units = [0] * 768
    units[0], units[512] = 256 << 10, 1 << 31
    for byte in [*range(1, 10), *range(11, 0x80), *range(0xC2, 0xF5)]:
        units[256 ^ byte] = ((256 ^ byte ^ 512) << 10) | (1 << 8) | byte
    charsmap = struct.pack("<769I", 4 * len(units), *units) + b"x\0"
    config = {"type": "Precompiled", "precompiled_charsmap": base64.b64encode(charsmap).decode()}
    return np.array(list(map(len, normalize_text(config, "\n".join(texts)).split("\n"))), np.int32)


def _find_joining(codes: I32, template: str) -> I32:
    """The `codes` that, as the `_` of `template`, make its last character continue a grapheme.

    A grapheme that starts at the last character is short, so a further accent adds no output.
    """
    texts = [template.replace("_", chr(code)) for code in codes]
    return codes[_count_graphemes([text + _ACUTE for text in texts]) > _count_graphemes(texts)]


@cache_on_disk
def find_grapheme_flags() -> I32:
    """The flags of `kernels.normalizers.precompiled` for each code point."""
    # The other planes have only ideographs, private use and unassigned code points.
    codes = np.setdiff1d(SCALAR_VALUES[np.isin(SCALAR_VALUES >> 16, (0, 1, 14))], (0, 10, 13))
    is_control = _count_graphemes([chr(code) + 2 * _ACUTE for code in codes]) == 2
    attaches = _count_graphemes(["a" + chr(code) for code in codes]) == 1
    attaching, others = codes[attaches], codes[~attaches & ~is_control]
    prepends = _find_joining(others, "_" + _KA)
    others = np.setdiff1d(others, prepends)

    flags = np.zeros(CODE_POINT_COUNT, np.int32)
    flags[[0, 10, 13, *codes[is_control]]] |= precompiled.CONTROL
    flags[attaching] |= precompiled.ATTACHES
    flags[prepends] |= precompiled.PREPEND
    flags[ord(_JOINER)] |= precompiled.JOINER
    flags[_find_joining(others, f"_{_JOINER}{_EMOJI}")] |= precompiled.PICTOGRAPH
    flags[_find_joining(attaching, f"{_EMOJI}_{_JOINER}{_EMOJI}")] |= precompiled.EMOJI_EXTEND
    flags[_find_joining(others, f"_{_VIRAMA}{_KA}")] |= precompiled.CONSONANT
    flags[_find_joining(attaching, f"{_KA}_{_KA}")] |= precompiled.LINKER
    flags[_find_joining(attaching, f"{_KA}{_VIRAMA}_{_KA}")] |= precompiled.CONJUNCT_EXTEND
    flags[ord("\r")] |= 1 << precompiled.ENDS_SHIFT
    flags[ord("\n")] |= 1 << precompiled.FOLLOWS_SHIFT
    before_lead, before_vowel, before_trail = (_find_joining(others, "_" + jamo) for jamo in _JAMO)
    ends = before_lead, np.intersect1d(before_vowel, before_trail)
    ends_by_jamo = zip(_JAMO, (*ends, np.setdiff1d(before_trail, before_vowel)), strict=True)
    for index, (jamo, ending) in enumerate(ends_by_jamo):
        flags[ending] |= 2 << (precompiled.ENDS_SHIFT + index)
        following = _find_joining(others[others < 0x10000], jamo + "_")
        flags[following] |= 2 << (precompiled.FOLLOWS_SHIFT + index)
    return flags
