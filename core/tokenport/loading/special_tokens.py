"""Parses the tokens of `tokenizer_config.json`, in each form that `transformers` has written."""

from typing import Any, NamedTuple

from tokenport.errors import LoadError
from tokenport.loading.classes import ClassDefaults
from tokenport.loading.config_files import Config

_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


class ConfiguredTokens(NamedTuple):
    """Each token is a dict with its `content` and those of `_FLAGS` that the config sets."""

    named: dict[str, Config]
    extra: list[Config]
    by_id: dict[int, Config]

    def get_contents(self) -> dict[str, str]:
        """Of the named tokens, such as `{"unk_token": "[UNK]"}`."""
        return {name: token["content"] for name, token in self.named.items()}


def parse_configured_tokens(tokenizer_config: Config, defaults: ClassDefaults) -> ConfiguredTokens:
    extra = tokenizer_config.get("extra_special_tokens")
    values = {f"{role}_token": token for role, token in defaults.tokens.items()}
    # `_parse_token` drops nulls, which remove a default, and flags such as `add_bos_token`.
    values |= {key: value for key, value in tokenizer_config.items() if key.endswith("_token")}
    for group in (tokenizer_config.get("model_specific_special_tokens"), extra):
        values |= group if isinstance(group, dict) else {}
    if not (extra and isinstance(extra, list)):
        extra = tokenizer_config.get("additional_special_tokens") or []
    if not isinstance(extra, list):
        raise LoadError("tokenizer_config.json: additional_special_tokens must be a list")
    named = {name: token for name, value in values.items() if (token := _parse_token(value))}
    by_id = _parse_added_tokens(tokenizer_config.get("added_tokens_decoder") or {})
    return ConfiguredTokens(named, list(filter(None, map(_parse_token, extra))), by_id)


def _parse_added_tokens(entries: Any) -> dict[int, Config]:
    field, tokens = "tokenizer_config.json: added_tokens_decoder", {}
    if not isinstance(entries, dict):
        raise LoadError(f"{field} must be an object")
    for key, value in entries.items():
        digits, token = str(key), _parse_token(value)
        if not (digits.isdecimal() and len(digits) < 10 and token):
            raise LoadError(f"{field}[{digits[:40]!r}] needs an id as its key, and a content")
        tokens[int(digits)] = token
    return dict(sorted(tokens.items()))


def _parse_token(value: Any) -> Config | None:
    fields = value if isinstance(value, dict) else {"content": value}
    if not isinstance(fields.get("content"), str):
        return None
    flags = {flag: fields[flag] for flag in _FLAGS if isinstance(fields.get(flag), bool)}
    return {"content": fields["content"], **flags}
