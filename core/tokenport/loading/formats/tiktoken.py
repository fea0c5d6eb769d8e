"""tiktoken's rank files. They have no pattern and no special tokens, so presets supply those."""

import base64
import hashlib
from collections.abc import Iterable

from tokenport.errors import LoadError
from tokenport.loading.conversion import patterns
from tokenport.loading.conversion.builders import Conversion
from tokenport.loading.conversion.ranks import TiktokenPreset, convert_ranks
from tokenport.loading.formats import base
from tokenport.runtime.extras import require_extra


def _read_file(file: base.VocabularyFile) -> base.LoadedPipeline:
    return base.convert_cached(file.path, _convert_file, file.read_bytes(), file.build_settings())


FORMAT = base.FileFormat(
    "a tiktoken file",
    _read_file,
    rb"\s*(?:[A-Za-z0-9+/]+=* +\d+ *[\r\n]+){2}",
    name_patterns=("tiktoken.model", "*.tiktoken", "*.model"),
    file_sets=("tiktoken.model",),
    fallback_file_sets=("*.tiktoken", "original/tokenizer.model"),
)
# OpenAI's patterns use possessive quantifiers for speed. These equivalents have none.
_EQUIVALENT_PATTERNS = {
    r"'(?:[sdmt]|ll|ve|re)| ?\p{L}++| ?\p{N}++| ?[^\s\p{L}\p{N}]++"
    r"|\s++\z|\s+(?!\S)|\s": patterns.GPT2,
    r"'(?i:[sdmt]|ll|ve|re)|[^\r\n\p{L}\p{N}]?+\p{L}++|\p{N}{1,3}| ?[^\s\p{L}\p{N}]++[\r\n]*+"
    r"|\s++\z|\s*[\r\n]|\s+(?!\S)|\s": patterns.CL100K,
}


def _number_tokens(first_id: int, names: Iterable[str]) -> dict[int, str]:
    return {token_id: f"<|{name}|>" for token_id, name in enumerate(names, first_id)}


def _list_reserved(prefix: str, start: int, stop: int) -> list[str]:
    return [f"{prefix}reserved_special_token_{index}" for index in range(start, stop)]


def _build_llama_preset(pattern: str, first_id: int, names: list[str]) -> TiktokenPreset:
    tokens = _number_tokens(first_id, ["begin_of_text", "end_of_text", *names])
    pad = next(name for name in names if name.startswith("finetune_right_pad"))
    roles = {"bos_token": tokens[first_id], "eos_token": tokens[first_id + 1]}
    return TiktokenPreset(pattern, tokens, roles | {"pad_token": f"<|{pad}|>"}, adds_bos=True)


_FIM = "fim_prefix", "fim_middle", "fim_suffix"
_LLAMA3 = [
    *(*_list_reserved("", 0, 2), "finetune_right_pad_id", "step_id", "start_header_id"),
    *("end_header_id", "eom_id", "eot_id", "python_tag", "image", *_list_reserved("", 2, 246)),
]
_LLAMA4 = [
    *(*_FIM, "header_start", "header_end", "eom", "eot", "step"),
    *(*_list_reserved("text_post_train_", 0, 6), "python_start", "python_end"),
    *("finetune_right_pad", *_list_reserved("text_post_train_", 8, 69), "image_start", "image_end"),
    *(*_list_reserved("vision_", 0, 2), "tile_x_separator", "tile_y_separator"),
    *(*_list_reserved("vision_", 2, 6), "image", *_list_reserved("vision_", 6, 7), "patch"),
    *(*_list_reserved("vision_", 7, 1048), *_list_reserved("reasoning_", 0, 8)),
    *("reasoning_thinking_start", "reasoning_thinking_end", *_list_reserved("", 0, 904)),
]
_QWEN = _number_tokens(151643, ["endoftext", "im_start", "im_end"])
_QWEN |= _number_tokens(151646, (f"extra_{index}" for index in range(205)))
_CL100K = _number_tokens(100257, ["endoftext", *_FIM]) | {100276: "<|endofprompt|>"}
_O200K = {199999: "<|endoftext|>", 200018: "<|endofprompt|>"}
# By the first 16 digits of the file's SHA-256.
PRESETS = {
    "306cd27f03c1a714": TiktokenPreset(patterns.GPT2, {50256: "<|endoftext|>"}),  # r50k_base
    "94b5ca7dff4d0076": TiktokenPreset(patterns.GPT2, {50256: "<|endoftext|>"}),  # p50k_base
    "223921b76ee99bde": TiktokenPreset(patterns.CL100K, _CL100K),
    "446a9538cb6c348e": TiktokenPreset(patterns.O200K, _O200K),
    "82e9d31979e92ab9": _build_llama_preset(patterns.LLAMA3, 128000, _LLAMA3),
    "d0bdbaf59b0762c8": _build_llama_preset(patterns.O200K, 200000, _LLAMA4),
    "b2b1b8dfb5cc5f02": TiktokenPreset(patterns.QWEN, _QWEN, normalizers=[{"type": "NFC"}]),
}
_KIMI_DIGEST, _KIMI_SPECIAL_TOKEN_COUNT = "b6c497a7469b33ce", 256


def _convert_file(content: bytes, settings: base.VocabularySettings) -> Conversion:
    ranks, canonical_hash = {}, hashlib.sha256()
    # tiktoken's reader is not used: it caches by path, so it misses a change to the file.
    for line_number, line in enumerate(content.splitlines(), 1):
        if fields := line.split():
            try:
                token, rank = fields
                ranks[base64.b64decode(token, validate=True)] = int(rank)
            except ValueError:
                raise LoadError(f"line {line_number} is not a base64 token and a rank") from None
            canonical_hash.update(b"%s %s\n" % (token, rank))
    preset = _find_preset(digest := canonical_hash.hexdigest()[:16], len(ranks), settings)
    if "pat_str" in settings.tokenizer_config and digest not in PRESETS:  # Else it is complete.
        settings.check_token_count(len(ranks), settings.vocab_size or 0, content.endswith(b"\n"))
    added = settings.get_added_tokens()
    tokens = {n: token for n, token in preset.special_tokens.items() if token not in added.values()}
    return convert_ranks(ranks, preset._replace(special_tokens=tokens | added))


def _find_preset(digest: str, rank_count: int, settings: base.VocabularySettings) -> TiktokenPreset:
    config = settings.tokenizer_config
    if (pattern := config.get("pat_str")) is not None:
        return TiktokenPreset(patterns.from_fancy_regex(pattern), {}, roles={})
    if digest in PRESETS:
        return PRESETS[digest]
    if digest != _KIMI_DIGEST and "tokenization_kimi." not in str(config.get("auto_map")):
        cause = f"the split pattern is unknown, as its {rank_count} ranks match no known file"
        advice = "load its directory, with the pattern as pat_str in tokenizer_config.json"
        raise LoadError(f"{cause}; if it is complete, {advice}")
    if (first_id := min(settings.get_added_tokens(), default=None)) is None:
        raise LoadError("Kimi's special tokens are missing: tokenizer_config.json must name them")
    if first_id != rank_count:
        mismatch = f"it has {rank_count} ranks, but special tokens start at {first_id}"
        raise LoadError(f"{mismatch}; it may be truncated")
    ids = range(first_id, first_id + _KIMI_SPECIAL_TOKEN_COUNT)
    tokens = {token_id: f"<|reserved_token_{token_id}|>" for token_id in ids}
    return TiktokenPreset(patterns.KIMI, tokens, {"bos_token": "[BOS]", "eos_token": "[EOS]"})


def read_encoding(source: str) -> base.LoadedPipeline:
    """`source` is `tiktoken:` and the name of an OpenAI encoding or model."""
    with require_extra("formats", source):
        from tiktoken import __version__, encoding_name_for_model
        from tiktoken_ext.openai_public import ENCODING_CONSTRUCTORS

    def convert_encoding(name: str, _version_in_cache_key: str) -> Conversion:
        try:
            encoding = ENCODING_CONSTRUCTORS[name]()
        except (OSError, ValueError) as error:
            cause = f"tiktoken could not download {name} ({type(error).__name__})"
            advice = "without a network, set TIKTOKEN_CACHE_DIR or load a .tiktoken file"
            raise LoadError(f"{cause}; {advice}") from error
        # If two tokens share an id, the first is kept.
        tokens = {n: token for token, n in reversed(encoding["special_tokens"].items())}
        pattern = patterns.from_fancy_regex(encoding["pat_str"])
        preset = TiktokenPreset(_EQUIVALENT_PATTERNS.get(pattern, pattern), tokens)
        return convert_ranks(encoding["mergeable_ranks"], preset)

    name = source.removeprefix("tiktoken:")
    try:
        name = name if name in ENCODING_CONSTRUCTORS else encoding_name_for_model(name)
    except KeyError:
        known = ", ".join(ENCODING_CONSTRUCTORS)
        raise LoadError(f"{source}: no such model or encoding; the encodings are {known}") from None
    return base.convert_cached(source, convert_encoding, name, __version__)
