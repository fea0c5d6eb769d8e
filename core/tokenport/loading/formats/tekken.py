"""Mistral's `tekken.json`: a block of special token ids, followed by tiktoken ranks."""

import base64

from tokenport.errors import LoadError
from tokenport.loading.config_files import Config
from tokenport.loading.conversion.builders import Conversion
from tokenport.loading.conversion.patterns import from_fancy_regex
from tokenport.loading.conversion.ranks import TiktokenPreset, convert_ranks

_ROLES = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>", "pad_token": "<pad>"}
# The special tokens of a file up to version 7 that does not list its own.
_DEFAULT_TOKENS = [
    *("<unk>", "<s>", "</s>", "[INST]", "[/INST]", "[AVAILABLE_TOOLS]", "[/AVAILABLE_TOOLS]"),
    *("[TOOL_RESULTS]", "[/TOOL_RESULTS]", "[TOOL_CALLS]", "[IMG]", "<pad>", "[IMG_BREAK]"),
    *("[IMG_END]", "[PREFIX]", "[MIDDLE]", "[SUFFIX]", "[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]"),
    "[TOOL_CONTENT]",
]
_MAX_SPECIAL_TOKENS = 1 << 16


def convert_fields(fields: Config) -> Conversion:
    config = fields["config"]
    size, first_id = config["default_vocab_size"], config["default_num_special_tokens"]
    if not (isinstance(size, int) and isinstance(first_id, int)):
        raise LoadError("default_vocab_size and default_num_special_tokens must be integers")
    if (listed := fields.get("special_tokens")) is not None:
        named = {token["rank"]: token["token_str"] for token in listed}
    elif config["version"] in ("v1", "v2", "v3", "v7"):
        named = dict(enumerate(_DEFAULT_TOKENS))
    else:
        raise LoadError(f"it lists no special_tokens, which version {config['version']!r} requires")
    entries = fields["vocab"][: size - first_id]
    if not len(named) <= first_id <= _MAX_SPECIAL_TOKENS or first_id + len(entries) != size:
        sizes = f"default_vocab_size {size} and default_num_special_tokens {first_id}"
        raise LoadError(f"{sizes} do not match its {len(entries)} + {len(named)} tokens")
    tokens = (base64.b64decode(entry["token_bytes"], validate=True) for entry in entries)
    ranks = {token: first_id + entry["rank"] for token, entry in zip(tokens, entries, strict=True)}
    special_tokens = {token_id: f"<SPECIAL_{token_id}>" for token_id in range(first_id)} | named
    preset = TiktokenPreset(from_fancy_regex(config["pattern"]), special_tokens, _ROLES, True)
    pipeline, roles, _ = convert_ranks(ranks, preset)
    # mistral-common never matches a special token in text.
    return Conversion(pipeline, roles | {"split_special_tokens": True})
