"""Runs the decoders that no table describes, such as CTC, on the reference library.

A stream decodes its new ids after a context of the last ids that it emitted, and returns what they
add. Its state is the mode, the context's length, and the context and buffered ids in 32 bits each.
"""

from array import array
from itertools import takewhile

from tokenport.decoding.incremental import END, MAX_BUFFERED_BYTES, MORE, SKIPS_SPECIAL
from tokenport.decoding.table import BYTE_TOKEN, build_bare_decoder
from tokenport.errors import InvalidRequestError
from tokenport.jit import I32
from tokenport.reference.components import convert_errors
from tokenport.reference.tokenizer import Reference
from tokenport.runtime.supervision import release_memory, reserve_memory

_MAX_CONTEXT_IDS = 16
_BYTES_PER_ID = 256  # The reference makes several copies of each token.
_GIL_RELEASE_THRESHOLD = 1 << 14


class ReferenceDecoder:
    def __init__(self, reference: Reference, has_byte_tokens: int) -> None:
        self._reference, self._has_byte_tokens = reference, has_byte_tokens
        self._decoder = build_bare_decoder(reference)

    def decode_row(self, row: I32, state: bytes, ending: int) -> tuple[str, bytes]:
        """Returns the text that `row` makes stable, and the new state."""
        reserve_memory(_BYTES_PER_ID * len(row))
        skipped = self._reference.special_token_ids if state[0] & SKIPS_SPECIAL else ()
        pairs = zip(new_ids := row.tolist(), self._reference.get_tokens(new_ids), strict=True)
        context, ids = _unpack_state(state)
        ids += [token_id for token_id, token in pairs if token is not None and token not in skipped]
        stable_count = len(ids) if ending == END else self._count_stable(context, ids, ending)
        text = self._decode_suffix(context, ids[:stable_count])
        context = self._trim_context(context + ids[:stable_count])
        release_memory(_BYTES_PER_ID * len(row))
        packed_ids = array("I", context + ids[stable_count:]).tobytes()
        return text, bytes([state[0], len(context)]) + packed_ids

    def get_buffered_text(self, state: bytes) -> str:
        return self._decode_suffix(*_unpack_state(state)).partition("\ufffd")[0]

    def is_valid_state(self, state: bytes) -> bool:
        id_count, remainder = divmod(len(state) - 2, 4)
        if remainder or not 0 <= id_count <= _MAX_CONTEXT_IDS + MAX_BUFFERED_BYTES + 3:
            return len(state) == 1
        ids = array("I", state[2:])
        return state[1] <= _MAX_CONTEXT_IDS and None not in self._reference.get_tokens(ids)

    def get_token_bytes(self, token_id: int) -> bytes:
        if (token := self._reference.get_tokens([token_id])[0]) is None:
            return b""
        if byte := self._get_byte(token_id):
            return byte
        with convert_errors(_build_error):  # Decoders treat the first and last token specially.
            text: str = self._decoder.decode(["a", token, "b"])
        return text.removeprefix("a").removesuffix("b").encode()

    def _count_stable(self, context: list[int], ids: list[int], ending: int) -> int:
        """Excludes an incomplete last character and, if MORE follows, a run of byte tokens."""
        id_count = len(ids)
        if ending == MORE:
            run_length = len([*takewhile(self._get_byte, reversed(ids[-MAX_BUFFERED_BYTES:]))])
            id_count -= run_length if run_length < MAX_BUFFERED_BYTES else 0
        # A character is incomplete for at most three ids. After more, it is invalid.
        for end in range(id_count, max(0, id_count - 3) - 1, -1):
            last_ids = self._trim_context(context + ids[:end])
            if not end or not self._decode(last_ids).endswith("\ufffd"):
                return end
        return id_count

    def _trim_context(self, ids: list[int]) -> list[int]:
        """The last `_MAX_CONTEXT_IDS`, without the bytes of a character that began before them."""
        if len(ids) <= _MAX_CONTEXT_IDS:
            return ids
        ids = ids[-_MAX_CONTEXT_IDS:]
        return ids[len([*takewhile(self._is_continuation, ids[:3])]) :]

    def _get_byte(self, token_id: int) -> bytes:
        """The byte of a byte token. Empty for any other token."""
        match = BYTE_TOKEN.fullmatch(self._reference.get_tokens([token_id])[0] or "")
        return bytes([int(match[1], 16)]) if match and self._has_byte_tokens else b""

    def _is_continuation(self, token_id: int) -> bool:
        return b"\x80" <= self._get_byte(token_id) < b"\xc0"

    def _decode_suffix(self, context: list[int], ids: list[int]) -> str:
        return self._decode(context + ids)[len(self._decode(context)) :] if ids else ""

    def _decode(self, ids: list[int]) -> str:
        with convert_errors(_build_error):
            if len(ids) > _GIL_RELEASE_THRESHOLD:  # Only `decode_batch` releases the GIL.
                return str(self._reference.tokenizer.decode_batch([ids], False)[0])
            return self._decoder.decode(self._reference.get_tokens(ids)) if ids else ""


def _unpack_state(state: bytes) -> tuple[list[int], list[int]]:
    ids, context_length = array("I", state[2:]).tolist(), state[1] if len(state) > 1 else 0
    return ids[:context_length], ids[context_length:]


def _build_error(error: BaseException) -> InvalidRequestError:
    return InvalidRequestError("this model's decoder fails on these ids", "ids")
