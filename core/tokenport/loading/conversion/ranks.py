"""Converts tiktoken ranks, from any file format, to a byte-level BPE pipeline."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from tokenport.compiler.models.byte_level import BYTE_TO_CHAR
from tokenport.errors import LoadError
from tokenport.loading.config_files import Config
from tokenport.loading.conversion import builders, patterns
from tokenport.loading.conversion.builders import build_bos_eos_layouts
from tokenport.loading.conversion.merges import recover_merges


class TiktokenPreset(NamedTuple):
    """What a vendor's code defines for a table of ranks."""

    pattern: str
    special_tokens: dict[int, str]
    roles: dict[str, str] = {"eos_token": "<|endoftext|>"}  # noqa: RUF012
    adds_bos: bool = False
    normalizers: Sequence[Config] = ()


def convert_ranks(ranks: Mapping[bytes, int], preset: TiktokenPreset) -> builders.Conversion:
    ids = {token.decode("latin-1").translate(BYTE_TO_CHAR): rank for token, rank in ranks.items()}
    if not ids.keys() >= set(BYTE_TO_CHAR):
        raise LoadError("some bytes have no token, so the file may be truncated")
    merges = recover_merges(ids)
    # tiktoken looks up the full pre-token first, which matters only if no merge makes some token.
    ignore_merges = len(merges) + len(BYTE_TO_CHAR) < len(ids)
    ids |= {token: token_id for token_id, token in preset.special_tokens.items()}
    if len(set(ids.values())) < len(ranks) + len(preset.special_tokens):
        raise LoadError("two tokens have the same id or the same text")
    # tiktoken drops unmatched text. If there is none, "Isolated" is equivalent, and the compiler
    # finds more safe boundaries for it.
    invert = preset.pattern not in patterns.MATCH_ALL_TEXT
    split = builders.build_split(preset.pattern, "Removed" if invert else "Isolated", invert)
    roles = {role: token for role, token in preset.roles.items() if token in ids}
    model = builders.build_bpe(ids, merges, ignore_merges=ignore_merges)
    template = builders.build_template(build_bos_eos_layouts(preset.adds_bos, False), roles, ids)
    added = (builders.build_added_token(*item) for item in preset.special_tokens.items())
    steps, decoder = [split, builders.build_byte_level()], builders.build_byte_level()
    pipeline = builders.build_pipeline(model, preset.normalizers, steps, template, decoder, added)
    return builders.Conversion(pipeline, roles)
