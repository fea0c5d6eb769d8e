"""The bytes that each id contributes to a decoded text.

With the common decoders, a token's bytes depend only on whether it starts the text, so decoding
is a table lookup and a copy.
"""

import re
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from tokenport.compiler.models.byte_level import decode_token_bytes
from tokenport.jit import I64, U8, inline_function
from tokenport.jit.blocks import BLOCK_BYTES
from tokenport.reference.components import build_reference_tokenizer, flatten_sequence
from tokenport.reference.tokenizer import Reference

# An entry is `(start << _START_SHIFT) | (length << _LENGTH_SHIFT) | flags`.
PRESENT, SPECIAL = 1, 2
BYTEWISE = 4
"""The token's bytes must be validated as UTF-8 together with those of its neighbours."""
_LENGTH_SHIFT, _START_SHIFT = 3, 32
_LENGTH_MASK = (1 << (_START_SHIFT - _LENGTH_SHIFT)) - 1
LONG = (_LENGTH_MASK & -BLOCK_BYTES) << _LENGTH_SHIFT
"""An entry has one of these bits if its length is at least BLOCK_BYTES."""
_DATA_PADDING = 64

# The reference parses the two digits with Rust's parser, which allows a plus sign.
BYTE_TOKEN = re.compile(r"<0x([+0-9a-fA-F][0-9a-fA-F])>")

_REPLACE_SPACES = {"type": "Replace", "pattern": {"String": "▁"}, "content": " "}
_BYTE_FALLBACK = {"type": "ByteFallback"}
_SENTENCEPIECE_DECODERS = [
    [_REPLACE_SPACES, *fallback, {"type": "Fuse"}, *strip]
    for fallback in ([], [_BYTE_FALLBACK])
    for strip in ([], [{"type": "Strip", "content": " ", "start": 1, "stop": 0}])
]
# For a whole vocabulary in one batch, the allocators would retain 60 MiB.
_TOKEN_BATCH_SIZE = 1 << 12

_DecodedTokens = tuple[list[bytes], list[bytes], list[bool]]
"""Each token's bytes at the start of a text, its bytes elsewhere, and whether it is `BYTEWISE`."""
_TokenDecoder = Callable[[list[str]], _DecodedTokens]


class DecodeTable(NamedTuple):
    entries: I64
    """Two rows by id: for the start of a text, and for elsewhere. Kernels see them flattened."""
    data: U8
    """The tokens' bytes, and `_DATA_PADDING` zeros because kernels copy whole blocks."""
    has_byte_tokens: int
    """Whether the decoder has ByteFallback."""
    is_exact: int
    """If false, the table serves only to validate ids and to estimate sizes."""
    model_vocab_size: int = 0
    """An id below this that has no entry decodes to nothing."""


@inline_function
def get_span(entry: int) -> tuple[int, int]:
    """The start and length of a token's bytes in `DecodeTable.data`."""
    return entry >> _START_SHIFT, (entry >> _LENGTH_SHIFT) & _LENGTH_MASK


def load_decode_table(reference: Reference, model_vocab_size: int) -> DecodeTable:
    table = reference.load_or_build("decoding", __file__, lambda: _build_table(reference))
    return table._replace(model_vocab_size=model_vocab_size)


def build_bare_decoder(reference: Reference) -> Any:
    """The reference's decoder alone, which needs no vocabulary."""
    return build_reference_tokenizer(decoder=reference.pipeline_config["decoder"]).decoder


def _build_table(reference: Reference) -> DecodeTable:
    decoders = flatten_sequence(reference.pipeline_config["decoder"])
    decode, special_ids = _select_token_decoder(reference, decoders), reference.special_token_ids
    entries, data = np.zeros((2, reference.id_limit), np.int64), bytearray()
    for first_id in range(0, reference.id_limit, _TOKEN_BATCH_SIZE):
        strings = reference.get_tokens(range(first_id, first_id + _TOKEN_BATCH_SIZE))
        ids = [token_id for token_id, token in enumerate(strings, first_id) if token is not None]
        tokens = [token for token in strings if token is not None]
        initial, medial, is_bytewise = (decode or _decode_verbatim)(tokens)
        flags = PRESENT + SPECIAL * np.array([token in special_ids for token in tokens], np.int64)
        flags += BYTEWISE * np.array(is_bytewise, np.int64)
        stored = initial if medial is initial else initial + medial
        lengths = np.array(list(map(len, stored)), np.int64)
        starts = len(data) + lengths.cumsum() - lengths
        spans = (starts << _START_SHIFT) | (lengths << _LENGTH_SHIFT)
        entries[:, ids] = spans.reshape(1 if medial is initial else 2, len(ids)) | flags
        data += b"".join(stored)
    padded = np.frombuffer(data + bytes(_DATA_PADDING), np.uint8)
    return DecodeTable(entries, padded, _BYTE_FALLBACK in decoders, decode is not None)


def _select_token_decoder(reference: Reference, decoders: list[Any]) -> _TokenDecoder | None:
    """Returns None if no table can represent `decoders`."""
    has_byte_tokens = _BYTE_FALLBACK in decoders
    match decoders:
        case [{"type": "ByteLevel"}]:
            return _decode_byte_level
        case [] if reference.pipeline_config["decoder"] is None:
            return partial(_decode_each, " ".join, False)
        case [{"type": "WordPiece" | "Metaspace" | "Fuse"}]:
            return partial(_decode_each, build_bare_decoder(reference).decode, False)
        # An empty token does not start a text, so the next one would lose its space too.
        case _ if decoders in _SENTENCEPIECE_DECODERS and reference.find_token_id("") is None:
            return partial(_decode_each, build_bare_decoder(reference).decode, has_byte_tokens)
    return None


def _decode_verbatim(tokens: list[str]) -> _DecodedTokens:
    decoded = [token.encode() for token in tokens]
    return decoded, decoded, [False] * len(tokens)


def _decode_byte_level(tokens: list[str]) -> _DecodedTokens:
    """A token with any character outside the byte alphabet decodes to itself."""
    decoded = [decode_token_bytes(token) or token.encode() for token in tokens]
    is_bytewise = [not raw or raw.decode(errors="ignore").encode() != raw for raw in decoded]
    return decoded, decoded, is_bytewise


def _decode_each(decode: Any, has_byte_tokens: bool, tokens: list[str]) -> _DecodedTokens:
    """Decodes each token alone, and after another token."""
    prefix_length = len(decode(["a"]))
    initial = [decode([token]).encode() for token in tokens]
    medial = [decode(["a", token])[prefix_length:].encode() for token in tokens]
    is_bytewise = [False] * len(tokens)
    for index, token in enumerate(tokens):
        if has_byte_tokens and (match := BYTE_TOKEN.fullmatch(token)):
            is_bytewise[index] = True
            if (byte := int(match[1], 16)) >= 0x80:
                initial[index] = medial[index] = bytes([byte])
    return initial, medial, is_bytewise
