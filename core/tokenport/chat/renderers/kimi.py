"""Prepares tools as Kimi's tokenizer class does before the template runs.

It sorts their keys at every depth, and also declares them in TypeScript, as `tools_ts_str`. If a
schema has no such declaration, that variable stays unset and the template prints JSON.
"""

from contextlib import suppress
from typing import Any

from tokenport.chat.conversation import Compatibility, Conversation
from tokenport.chat.parsing import Function, join_texts
from tokenport.chat.renderers.jinja import JinjaRenderer
from tokenport.chat.sandbox.limiter import OBJECT_BYTES, get_limiter
from tokenport.chat.sandbox.runtime import dump_json
from tokenport.loading.model import Model

_HEADER, _INDENT = "# Tools\n\n## functions\nnamespace functions {", "  "
_UNION_NAMES = {name: name for name in ("string", "number", "boolean", "null")}
_UNION_NAMES |= {"integer": "number", "object": "{}", "array": "Array<any>"}
_ENUM_TYPES = {"string": str, "number": (int, float), "integer": int, "boolean": bool}
_CONSTRAINTS = {"string": ("maxLength", "minLength", "pattern"), "array": ("maxItems", "minItems")}
_CONSTRAINTS |= dict.fromkeys(("number", "integer"), ("maximum", "minimum"))


class KimiRenderer(JinjaRenderer):
    @classmethod
    def matches(cls, model: Model) -> bool:
        return "tokenization_kimi" in str(model.info.tokenizer_config.get("auto_map"))

    def render(self, conversation: Conversation) -> str:
        template = self.get_template(conversation.tools is not None)
        if conversation.compatibility is Compatibility.LLAMA_CPP:
            return template.render(conversation)
        tools = _sort_keys(conversation.tools)
        variables = {"thinking": True, "preserve_thinking": False} | conversation.variables
        if tools and "tools_ts_str" in template.source:
            functions = [tool.get("function") for tool in tools if tool.get("type") == "function"]
            with suppress(AttributeError, LookupError, TypeError):
                lines = [_SchemaFormatter().declare_function(f) for f in functions if f]
                variables["tools_ts_str"] = join_texts([_HEADER, *lines, "}\n"]) if lines else ""
        return template.render(conversation._replace(tools=tools, variables=variables))


def _sort_keys(value: Any) -> Any:
    if isinstance(value, dict):
        get_limiter().add_bytes(4 * OBJECT_BYTES * len(value))
        return {key: _sort_keys(value[key]) for key in sorted(value)}
    return [_sort_keys(item) for item in value] if isinstance(value, list) else value


class _SchemaFormatter:
    """Formats one function, and collects the definitions that its schemas refer to."""

    def __init__(self) -> None:
        self._definitions: dict[str, Any] = {}
        self._is_recursive = False

    def declare_function(self, function: Function) -> str:
        schema = function.get("parameters") or {}
        parameters, lines = self._format_object(schema, ""), []
        if self._is_recursive:
            required, items = set(schema.get("required", ())), schema.get("properties", {}).items()
            fields = [self._format_field(k, value, _INDENT, k in required) for k, value in items]
            parameters, lines = "parameters", [f"interface parameters {_add_braces(fields, '')}"]
        for name, definition in list(self._definitions.items()):
            lines += _format_description(definition, "")
            lines.append(f"interface {name} {self._format_type(definition, '')}")
        declaration = f"type {function.get('name', 'function')} = (_: {parameters}) => any;"
        return join_texts([*lines, *_format_description(function, ""), declaration])

    def _format_type(self, schema: Any, indent: str) -> str:
        get_limiter().check_deadline()
        match schema:
            case bool():
                return "any" if schema else "null"
            case {"$ref": "#"}:
                self._is_recursive = True
                return "parameters"
            case {"$ref": reference}:
                name: str = reference.rpartition("/")[2]
                if not reference.startswith("#/$defs/") or name not in self._definitions:
                    raise LookupError("$ref is not in $defs")
                return name
            case {"anyOf": options}:
                return join_texts([self._format_type(option, indent) for option in options], " | ")
            case {"enum": values}:
                _check_enum(schema.get("type"), values)
                return " | ".join(f'"{v}"' if isinstance(v, str) else str(v) for v in values)
            case {"type": list(names)}:
                return " | ".join(_UNION_NAMES[name] for name in names)
            case {"type": "object"}:
                return self._format_object(schema, indent)
            case {"type": "array"}:
                item, inner = schema.get("items") or True, indent + _INDENT
                if comments := _format_comments(item, inner):
                    item_type = inner + self._format_type(item, inner)
                    return join_texts(["Array<", *comments, item_type, f"{indent}>"])
                return f"Array<{self._format_type(item, indent)}>"
            case {"type": type_name}:
                return "number" if type_name == "integer" else str(type_name)
        if schema != {}:
            raise TypeError("the schema has no TypeScript type")
        return "any"

    def _format_object(self, schema: dict[str, Any], indent: str) -> str:
        self._definitions |= schema.get("$defs") or {}
        inner, required = indent + _INDENT, set(schema.get("required", ()))
        properties = schema.get("properties", {})
        keys = sorted(properties, key=lambda key: (key not in required, key))
        fields = [self._format_field(key, properties[key], inner, key in required) for key in keys]
        if (additional := schema.get("additionalProperties")) is not None:
            value_type = "never" if additional is False else self._format_type(additional, inner)
            fields.append(f"{inner}[k: string]: {value_type}")
        return _add_braces(fields, indent)

    def _format_field(self, name: str, schema: Any, indent: str, is_required: bool) -> str:
        lines = _format_comments(schema, indent)
        if isinstance(schema, dict) and (default := schema.get("default")) is not None:
            text = repr(default) if isinstance(default, (int, float)) else dump_json(default)
            lines.append(f"{indent}// Default: {text}")
        line = f"{indent}{name}{'' if is_required else '?'}: {self._format_type(schema, indent)}"
        return join_texts([*lines, get_limiter().track_value(line)])


def _add_braces(fields: list[str], indent: str) -> str:
    return join_texts(["{", join_texts(fields, ",\n"), indent + "}"]) if fields else "{}"


def _format_description(schema: dict[str, Any], indent: str) -> list[str]:
    text, line_bytes = schema.get("description") or "", len(indent) + OBJECT_BYTES
    get_limiter().reserve_bytes(4 * len(text) + (text.count("\n") + 1) * line_bytes)
    return [line and f"{indent}// {line}" for line in text.split("\n")] if text else []


def _format_comments(schema: Any, indent: str) -> list[str]:
    """Returns the comment lines above a field: its description and its constraints."""
    if not isinstance(schema, dict):
        return []
    lines, type_name = _format_description(schema, indent), schema.get("type")
    if isinstance(type_name, str) and schema.keys().isdisjoint(("$ref", "anyOf", "enum")):
        notes = [f"{k}: {schema[k]}" for k in _CONSTRAINTS.get(type_name, ()) if k in schema]
        lines += [f"{indent}// {', '.join(notes)}"] if notes else []
    return lines


def _check_enum(schema_type: Any, values: Any) -> None:
    if isinstance(schema_type, list):
        if len(schema_type) not in (1, 2) or (len(schema_type) == 2 and "null" not in schema_type):
            raise TypeError("the enum has several types")
        schema_type = schema_type[-1] if schema_type[0] == "null" else schema_type[0]
    expected: Any = _ENUM_TYPES.get(str(schema_type), object)
    if not all(value is None or isinstance(value, expected) for value in values):
        raise TypeError("an enum value has another type")
