"""WordPiece: the longest token at each position, or one unknown token for the whole word."""

from tokenport.jit import I64, inline_function
from tokenport.kernels.buffers import Tokens, write_token
from tokenport.kernels.lookups import ROOT, find_child, find_longest_match
from tokenport.kernels.tables import ModelTables

CONTINUATION = 0xD800  # In the trie, this surrogate represents the subword prefix, such as `##`.


@inline_function
def encode_wordpiece(model: ModelTables, chars: I64, out: Tokens, initial_count: int) -> int:
    """Appends the tokens of `chars` at `out[initial_count:]`, and returns the new count."""
    node, start, count = ROOT, 0, initial_count
    while len(chars) <= model.max_word_chars:
        token_id, stop = find_longest_match(model.trie, node, chars, start)
        if stop == start:
            break
        count = write_token(out, count, token_id, chars[start], chars[stop - 1])
        if stop == len(chars):
            return count
        start, node = stop, find_child(model.trie, ROOT, CONTINUATION)
    return write_token(out, initial_count, model.unknown_id, chars[0], chars[len(chars) - 1])
