"""Compiles a BPE model, and derives the safe boundaries inside a pre-token from its merges.

A symbol is a token that BPE can start from or produce. Symbol 0 means none, and the product of a
merge with a lower rank has a lower symbol.
"""

from collections.abc import Collection, Mapping
from itertools import chain, product
from typing import Any

import numpy as np

from tokenport.compiler import arrays
from tokenport.compiler.arrays import UnsupportedError
from tokenport.compiler.boundaries.rules import BoundaryRule
from tokenport.compiler.models import merges
from tokenport.compiler.models.byte_level import BYTE_TO_CHAR, UTF8_BYTES, decode_token_text
from tokenport.jit import I64, U8
from tokenport.kernels.batched import hash_word_edges
from tokenport.kernels.lookups import CODE_BITS, CODE_MASK, NOT_FOUND
from tokenport.kernels.models.bpe import hash_pair
from tokenport.kernels.models.bpe_symbols import LAST, NOT_FIRST
from tokenport.kernels.tables import BpeTables

BYTE_TOKENS = [f"<0x{byte:02X}>" for byte in range(256)]


class CompiledBpe:
    def __init__(self, config: Mapping[str, Any], byte_level: bool) -> None:
        self._config, self._byte_level = config, byte_level
        self._vocabulary: dict[str, int] = config["vocab"]
        self._prefix = config["continuing_subword_prefix"] or ""
        self._suffix = config["end_of_word_suffix"] or ""
        self._affixes = (NOT_FIRST * bool(self._prefix)) | (LAST * bool(self._suffix))
        self._check_supported()

        # The initial token of each byte and each character, for each combination of affix flags.
        used_flags = sorted({flags & self._affixes for flags in range(4)})
        byte_tokens: list[Any] = BYTE_TOKENS if config["byte_fallback"] else [None] * 256
        char_tokens = {}
        if byte_level:
            byte_tokens = [self._add_affixes(*pair) for pair in product(range(4), BYTE_TO_CHAR)]
        else:
            for flags, char in product(used_flags, set("".join(self._vocabulary))):
                char_tokens[(flags << CODE_BITS) | ord(char)] = self._add_affixes(flags, char)
        ids = self._assign_symbols([*byte_tokens, *char_tokens.values(), config["unk_token"]])
        symbols, pairs = self._symbols, self._pairs
        byte_symbols = self._byte_symbols = [symbols.get(token, 0) for token in byte_tokens]
        chars = {key: symbols[token] for key, token in char_tokens.items() if token in symbols}
        self._char_symbols, self._unknown = chars, symbols.get(config["unk_token"], 0)
        if config["fuse_unk"] and self._unknown in chain.from_iterable(pairs):
            raise UnsupportedError("BPE that merges its fused unknown token")

        conflicts = np.zeros(256, np.uint8)
        if byte_level:
            indexes = (256 * flags + byte for flags in used_flags for byte in UTF8_BYTES)
            self.drops_text = not all(byte_symbols[index] for index in indexes)
            if self.drops_text and (self._unknown or config["byte_fallback"]):
                raise UnsupportedError("byte-level BPE that has unknown bytes")
            if not self._affixes:
                chars, conflicts = merges.build_char_symbols(symbols, byte_symbols, pairs)
        else:
            self.drops_text = not self._unknown and not self._covers_every_char()
        initial = {*(value & CODE_MASK for value in chars.values()), *byte_symbols, self._unknown}
        self._joins = merges.find_joined_symbols(pairs, initial)

        char_values = np.zeros((self._affixes << CODE_BITS) + arrays.CODE_POINT_COUNT, np.int32)
        char_values[list(chars)] = list(chars.values())
        words = self._find_unmerged_words() if config["ignore_merges"] else {}
        self.tables = BpeTables(
            *merges.build_pair_rows(pairs, ids),
            arrays.build_char_map(char_values),
            np.array(byte_symbols, np.int32),
            self._unknown,
            conflicts,
            _build_pair_filter(self._joins),
            arrays.build_trie(words) if words else arrays.EMPTY_I64,
            _build_word_filter(words),
            has_sequential_ids=ids[1:] == list(range(len(ids) - 1)),
            byte_level=byte_level,
            affix_flags=self._affixes,
            fuse_unknown=config["fuse_unk"],
            drops_bytes=byte_level and self.drops_text,
        )

    def _check_supported(self) -> None:
        config = self._config
        if config["dropout"] or len(config["merges"]) >= NOT_FOUND:
            raise UnsupportedError(f"BPE with dropout, or with {NOT_FOUND} merges or more")
        if config["unk_token"] is not None and config["unk_token"] not in self._vocabulary:
            raise UnsupportedError("BPE whose unknown token is not in the vocabulary")
        if config["byte_fallback"] and self._affixes:
            raise UnsupportedError("BPE with byte fallback and a prefix or suffix")
        if not all(right.startswith(self._prefix) for _, right in config["merges"]):
            raise UnsupportedError("BPE with a merge that lacks the subword prefix")

    def _add_affixes(self, flags: int, char: str) -> str:
        return self._prefix * bool(flags & NOT_FIRST) + char + self._suffix * bool(flags & LAST)

    def _assign_symbols(self, initial_tokens: list[Any]) -> list[int]:
        """Sets `_symbols` by token and `_pairs` by two symbols. Returns each symbol's token id."""
        id_of, prefix_length = self._vocabulary, len(self._prefix)
        token_pairs = self._config["merges"]
        rows = ((left, right, left + right[prefix_length:]) for left, right in token_pairs)
        id_rows = np.fromiter((id_of[token] for row in rows for token in row), np.int64)
        alphabet = sorted({id_of[token] for token in initial_tokens if token in id_of})
        reachable = merges.find_reachable_merges(alphabet, id_rows.reshape(-1, 3))
        products = reachable[:, 2].tolist()
        ids, used_ids = [0, *alphabet, *products], {*alphabet, *products}
        if products == sorted(products) and max(ids) < 2 * len(ids):
            ids = [0, *range(max(ids) + 1)]  # The ids are in order of rank, so symbol = id + 1.
        symbol_of = {id_: symbol for symbol, id_ in enumerate(ids[1:], 1) if id_ in used_ids}
        self._pairs = {
            (symbol_of[left], symbol_of[right]): symbol_of[merged]
            for left, right, merged in zip(*reachable.T.tolist(), strict=True)
        }
        self._symbols = {token: symbol_of[id_] for token, id_ in id_of.items() if id_ in symbol_of}
        return ids

    def _covers_every_char(self) -> bool:
        missing_bytes = (byte for byte in UTF8_BYTES if not self._byte_symbols[byte])
        return all(byte < 128 and byte in self._char_symbols for byte in missing_bytes)

    def _find_unmerged_words(self) -> dict[str, int]:
        """For `ignore_merges`: the pre-tokens that are one token, though merging may not yield it.

        Merging yields each token that has a symbol, if all merges start from single characters.
        """
        symbols, products = self._symbols, set(self._pairs.values())
        atoms = {token for token in symbols if len(token) != 1 and symbols[token] not in products}
        merges_atoms = not set(chain.from_iterable(self._pairs)).isdisjoint(map(symbols.get, atoms))
        merged = set() if self._affixes or merges_atoms else symbols.keys() - atoms
        decode, entries = decode_token_text if self._byte_level else str, self._vocabulary.items()
        texts = ((decode(token), id_) for token, id_ in entries if token not in merged)
        return {text: id_ for text, id_ in texts if text}

    def derive_boundary_rule(self) -> BoundaryRule:
        """Safe between characters that no token spans, if each always starts as its own symbol."""
        config, covers_all = self._config, self._covers_every_char()
        char_of = {symbol: code for code, symbol in self._char_symbols.items()}
        if (
            (self._byte_level or self._affixes or config["ignore_merges"])
            or self._unknown in char_of
            or not (covers_all or (self._unknown and not config["byte_fallback"]))
            or not all(left in char_of and right in char_of for left, right in self._joins)
        ):
            return BoundaryRule.from_constant(False)
        joined_chars = {(char_of[left], char_of[right]) for left, right in self._joins}
        unsafe = BoundaryRule.from_pairs(joined_chars)
        if not covers_all:  # Adjacent unknown characters may fuse.
            unknown = ~arrays.build_mask(self._char_symbols)
            unsafe |= BoundaryRule.from_masks(unknown, unknown)
        return ~unsafe


def _build_pair_filter(members: Collection[tuple[int, int]]) -> U8:
    """A Bloom filter with one hash function and at least 16 bits per member."""
    byte_count = max(2 * len(members), 1 << 12)
    pairs: Any = np.array(list(members), np.int64).reshape(-1, 2).T
    bits = np.zeros(8 * byte_count, bool)
    bits[hash_pair(pairs[0], pairs[1], byte_count)] = True
    return np.packbits(bits, bitorder="little")


def _build_word_filter(words: Collection[str]) -> I64:
    """Hashes each word's first and last 8 bytes. Under 1 in 1,000 other words matches too."""
    encoded = map(str.encode, words)
    edges = {word[:8].ljust(8, b"\0") + word[-8:].ljust(8, b"\0") for word in encoded}
    word_filter = np.zeros(len(edges) + 1, np.int64)
    heads, tails = np.frombuffer(b"".join(edges), "<i8").reshape(-1, 2).T
    np.bitwise_or.at(word_filter, *hash_word_edges(heads, tails, len(word_filter)))
    return word_filter
