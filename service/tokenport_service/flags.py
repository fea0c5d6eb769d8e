"""Command line flags and environment variables, derived from pydantic fields."""

import os
import re
from collections.abc import Iterator, Sequence
from typing import Any, get_args, get_origin

import click
from pydantic import ValidationError
from pydantic.fields import FieldInfo

from tokenport_service.settings import Settings

_BOOLEANS = {"true": True, "false": False}
_SIZE = re.compile(r"(\d[\d_]*(?:\.\d+)?) ?(?:([KMGT])(I?))?B?")


def parse_size(value: str | int) -> int:
    """Converts `4096`, `2GB` or `1.5GiB` to bytes. The `B` is optional, as in Kubernetes."""
    if not (match := _SIZE.fullmatch(str(value).strip().upper())):
        raise ValueError(f"{value!r} is not a size such as 4096, 500MB or 2GiB")
    number, prefix, binary_marker = match.groups(" ")
    return int(float(number) * (1024 if binary_marker else 1000) ** " KMGT".index(prefix))


class CommaSeparated(click.types.StringParamType):
    def split_envvar_value(self, rv: str) -> Sequence[str]:
        separators = "\n" if "{" in rv else "[,\n]"  # JSON contains commas.
        return [value.strip() for value in re.split(separators, rv) if value.strip()] or [""]


class ServeFlag(click.Option):
    def resolve_envvar_value(self, ctx: click.Context) -> str | None:
        # Kubernetes sets TOKENPORT_PORT=tcp://... in every pod beside a service of that name.
        if self.name == "port" and "://" in os.environ.get("TOKENPORT_PORT", ""):
            return None
        return super().resolve_envvar_value(ctx)


def _flatten_annotation(annotation: Any) -> Iterator[Any]:
    """Yields the types and literal values that `annotation` allows."""
    for member in get_args(annotation) or [annotation]:
        yield from _flatten_annotation(member) if get_args(member) else [member]


def describe_flag(name: str, field: FieldInfo) -> dict[str, Any]:
    """Returns the arguments of a `click.Option` for `field`, except its default."""
    allowed, flag = list(_flatten_annotation(field.annotation)), name.replace("_", "-")
    arguments: dict[str, Any] = {"param_decls": [f"--{flag}"]}
    description = " ".join((field.description or "").split())
    choices = [value for value in allowed if isinstance(value, str)]
    if get_origin(field.annotation) is tuple:
        arguments |= {"type": CommaSeparated(), "multiple": True}
        description += " May be repeated."
    elif choices and bool in allowed:  # Its value is optional.
        arguments |= {"type": click.Choice([*_BOOLEANS, *choices]), "is_flag": False}
        arguments |= {"flag_value": "true", "callback": lambda _, __, v: _BOOLEANS.get(v, v)}
    elif choices:
        arguments["type"] = click.Choice(choices)
    elif bool in allowed:
        arguments["param_decls"] = [f"--{flag}/--no-{flag}"]
    elif name.endswith(("_bytes", "_memory")):
        arguments |= {"type": parse_size, "metavar": "SIZE"}
    elif str not in allowed:
        arguments |= {"type": int, "metavar": "N"}
    return arguments | {"help": description}


def _build_serve_flag(name: str, field: FieldInfo) -> ServeFlag:
    arguments = describe_flag(name, field)
    arguments |= {"envvar": f"TOKENPORT_{name.upper()}", "show_envvar": True}
    if arguments.get("type") is int:  # `Settings` parses numbers, and its errors name the variable.
        arguments["type"] = str
    if field.annotation is bool:
        arguments |= {"param_decls": [f"--{name.replace('_', '-')}"], "is_flag": True}
    if name == "as_transformers":  # Its value is optional.
        arguments |= {"is_flag": False, "flag_value": "*"}
    return ServeFlag(default=field.default, show_default=True, **arguments)


FLAGS: list[click.Parameter] = [_build_serve_flag(*item) for item in Settings.model_fields.items()]


def read_settings(context: click.Context | None = None) -> Settings:
    """Reads the environment, and the parsed command line if there is a `context`."""
    context = context or click.Command("tokenport", params=FLAGS).make_context("tokenport", [])
    default = click.core.ParameterSource.DEFAULT
    names = [name for name in context.params if context.get_parameter_source(name) != default]
    try:
        return Settings(**{name: context.params[name] for name in names})
    except ValidationError as error:
        name, reason = str(error.errors()[0]["loc"][0]), error.errors()[0]["msg"]
        message = f"--{name.replace('_', '-')} (or TOKENPORT_{name.upper()}): {reason}"
        raise click.UsageError(message) from None
