"""A template's calls, filters and operators, within the limits of the active `RenderLimiter`.

Generated code calls these functions by name: see `generator._IMPORTS`.
"""

import json
from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from functools import lru_cache
from sys import getsizeof
from typing import Any

import jinja2
import orjson
from jinja2.exceptions import SecurityError
from jinja2.runtime import Context, Macro
from jinja2.utils import missing

from tokenport.chat.sandbox import limiter as limits
from tokenport.chat.sandbox.costs import estimate_cost, estimate_format, estimate_join
from tokenport.chat.sandbox.json_size import SCRATCH, measure_json
from tokenport.chat.sandbox.limiter import MAX_UNTRACKED_LENGTH, OBJECT_BYTES, get_limiter

# These filters take their input an item at a time, so the clock can be read between items.
_ITERATING_FILTERS = {"groupby", "list", "map", "max", "min", "sort", "sum", "unique"}
_ITERATING_FILTERS |= {"reject", "rejectattr", "select", "selectattr"}
_LIST_FILTERS = _ITERATING_FILTERS | {"dictsort", "reverse"}
# These return items of their input, so the result's size needs no estimate.
_SUBSET_FILTERS = _LIST_FILTERS - {"groupby", "map", "sum"}
_SUBSET_FILTERS |= {"attr", "d", "default", "first", "items", "last", "random"}
_SEQUENCES = (str, bytes, list, tuple)
_MAX_SEPARATORS_LENGTH, _MAX_ESCAPE_LENGTH, _JSON_SLICE_LENGTH = 4, len(r"\u0000"), 1 << 16
# The C encoder peaks at 2.25 times its output, in which a character takes up to 4 bytes.
_JSON_PEAK_BYTES_PER_CHARACTER = 9
# A value that measures up to this length peaks below `UNRESERVED_BYTES`, with these indents too.
_SMALL_JSON_LENGTH, _SHORT_INDENTS = 1 << 10, ("\t", " " * 2, " " * 4)


class TemplateUndefined(jinja2.Undefined):
    """Raises if an undefined `*_token` is printed, which would silently degrade the prompt."""

    __slots__ = ()

    def __str__(self) -> str:
        if self._undefined_obj is missing and str(name := self._undefined_name).endswith("_token"):
            advice = "set it in tokenizer_config.json or in chat_template_kwargs"
            raise jinja2.UndefinedError(f"this model does not define {name}; {advice}")
        return ""


class Namespace:
    """Replaces Jinja's class, which runs Python code for each attribute that is read."""

    def __init__(self, /, *mappings: Any, **values: Any) -> None:
        self.__dict__ = dict(*mappings, **values) if mappings else values
        for name in self.__dict__:
            if str(name).startswith("_"):
                raise SecurityError(f"a namespace's attribute cannot be named {name!r}")

    def __repr__(self) -> str:
        return f"<Namespace {to_text(dict(self.__dict__))}>"


def call_function(context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    limiter = get_limiter()
    limiter.check_deadline()
    if function is Namespace:
        namespace = Namespace(*args, **kwargs)
        return limiter.register_value(namespace, 4 * getsizeof(namespace.__dict__))
    # The sandbox wraps `str.format`.
    subject = getattr(getattr(function, "__wrapped__", function), "__self__", None)
    if not isinstance(subject, (str, bytes, int)):
        limiter.call_depth += 1  # An exception ends the render, so it needs no decrement.
        if limiter.call_depth > limits.MAX_DEPTH:
            raise limits.build_limit_error(f"nests over {limits.MAX_DEPTH} calls")
        if type(function) is Macro and not (function.catch_varargs or function.catch_kwargs):
            result = function(context.eval_ctx, *args, **kwargs)
        else:
            limiter.check_size(sum(map(limiter.estimate_size, (*args, *kwargs.values()))))
            sandbox: Any = context.environment
            result = limiter.measure_value(sandbox.call(context, function, *args, **kwargs))
        limiter.call_depth -= 1
        return result
    if function.__name__ == "join":
        args = tuple(map(to_sequence, args))
        limiter.reserve_bytes(estimate_join(args[0], subject))
    else:
        limiter.reserve_bytes(estimate_cost(function.__name__, subject, args, kwargs))
    if type(result := function(*args, **kwargs)) in (list, tuple):
        for piece in limiter.iterate_with_deadline(result):  # A piece may outlive the list.
            limiter.track_value(piece)
    return limiter.measure_value(result)


def bind_method(context: Context, subject: Any, name: str) -> Callable[..., Any]:
    """The general path of a method call, if `subject` lacks the type that the code expects."""
    function = context.environment.getattr(subject, name)
    return lambda *args: call_function(context, function, *args)


def wrap_filter_with_limits(name: str, original: Callable[..., Any]) -> Callable[..., Any]:
    """The wrapper takes the context, so Jinja does not run it while compiling, with no limiter."""
    implicit = getattr(getattr(original, "jinja_pass_arg", None), "name", None)

    @jinja2.pass_context
    def run_filter(context: Context, subject: Any, /, *args: Any, **kwargs: Any) -> Any:
        limiter = get_limiter()
        limiter.check_deadline()
        if name == "join":
            subject = to_sequence(subject)
            limiter.reserve_bytes(estimate_join(subject, args[0] if args else kwargs.get("d")))
        elif name in _LIST_FILTERS:
            limiter.reserve_bytes(OBJECT_BYTES * len(subject) if isinstance(subject, Sized) else 0)
            if name in _ITERATING_FILTERS and isinstance(subject, Iterable):
                subject = limiter.iterate_with_deadline(subject)
        else:
            limiter.reserve_bytes(estimate_cost(name, subject, args, kwargs))
        if implicit is None:
            result = original(subject, *args, **kwargs)
        else:
            first = context.eval_ctx if implicit == "eval_context" else context.environment
            result = original(context if implicit == "context" else first, subject, *args, **kwargs)
        if name in _SUBSET_FILTERS:
            return limiter.track_value(result)
        is_lazy = isinstance(result, Iterator)
        return limiter.measure_value(_limit_items(result) if is_lazy else result)

    return run_filter


def _limit_items(items: Iterator[Any]) -> Iterator[Any]:
    """Checks the total size of a lazy result as its items are produced."""
    limiter, size = get_limiter(), 0
    for item in limiter.iterate_with_deadline(items):
        limiter.reserve_bytes(size := limiter.check_size(size + limiter.estimate_size(item)))
        yield item


def get_attributes(namespace: Any) -> dict[str, Any]:
    if type(namespace) is not Namespace:
        raise jinja2.TemplateRuntimeError("cannot assign attribute on non-namespace object")
    return namespace.__dict__


def to_text(value: Any) -> str:
    if type(value) is str:
        return value
    limiter = get_limiter()
    limiter.reserve_bytes(limiter.check_size(limiter.estimate_size(value)))
    return limiter.track_value(str(value))


def to_sequence(items: Any) -> Any:
    """For a loop that reads its length or its neighbouring items."""
    if type(items) in (list, tuple, str, range):
        return items
    return get_limiter().track_value(list(get_limiter().iterate_with_deadline(items)))


def strip_text(value: Any) -> Any:
    value = (value if isinstance(value, str) else to_text(value)).strip()
    return value if len(value) <= MAX_UNTRACKED_LENGTH else get_limiter().track_value(value)


def add_operands(*operands: Any) -> Any:
    for operand in operands:
        if type(operand) is not str:
            break
    else:
        return get_limiter().join_strings(operands)
    limiter, total = get_limiter(), operands[0]
    for operand in operands[1:]:
        if isinstance(total, _SEQUENCES) and isinstance(operand, _SEQUENCES):
            size = limiter.check_size(limiter.estimate_size(total) + limiter.estimate_size(operand))
            limiter.reserve_bytes(8 * (len(total) + len(operand)))
            depth = max(limiter.get_depth(total), limiter.get_depth(operand))
            total = total + operand  # type: ignore[operator]
            limiter.register_value(total, getsizeof(total) + OBJECT_BYTES * len(total), size, depth)
        else:
            total = total + operand
    return total


def add_to_attribute(namespace: Any, name: str, *operands: Any) -> None:
    """`ns.text = ns.text + suffix`, which in a loop would otherwise take quadratic time."""
    values = get_attributes(namespace)
    if type(values.get(name)) is str and all(type(operand) is str for operand in operands):
        get_limiter().append_string(values, name, add_operands(*operands))
    else:
        first = values.get(name, TemplateUndefined(obj=namespace, name=name))
        values[name] = add_operands(first, *operands)


def compute_product(left: Any, right: Any) -> Any:
    limiter = get_limiter()
    for sequence, count in ((left, right), (right, left)):
        if isinstance(sequence, _SEQUENCES) and isinstance(count, int):
            limiter.check_size((limiter.estimate_size(sequence) - 4) * count)
            limiter.reserve_bytes(8 * len(sequence) * count)
    return limiter.measure_value(left * right)


def compute_power(base: Any, exponent: Any) -> Any:
    if isinstance(base, int) and isinstance(exponent, int):
        get_limiter().check_bits((base.bit_length() - 1) * exponent * (abs(base) > 1))
    return base**exponent


def compute_remainder(left: Any, right: Any) -> Any:
    if not isinstance(left, (str, bytes)):
        return left % right
    get_limiter().reserve_bytes(estimate_format(left, right))
    return get_limiter().track_value(left % right)


@lru_cache(32)
def _get_json_writer(ensure_ascii: bool, comma: str, colon: str, sort_keys: bool) -> Any:
    """`json.dumps` creates a C encoder for each call, which takes longer than a short value."""
    module: Any = json.encoder
    escape = module.encode_basestring_ascii if ensure_ascii else module.encode_basestring
    reject = json.JSONEncoder().default
    return module.c_make_encoder(None, reject, escape, None, colon, comma, sort_keys, False, True)


_write_json = _get_json_writer(False, ", ", ": ", False)


def dump_json(value: Any, write: Callable[[Any, int], Sequence[str]] = _write_json) -> str:
    """Serializes `value` with the C encoder `write`, after reserving that encoder's peak memory."""
    if not 0 <= (length := measure_json.run(id(value), SCRATCH)) <= _SMALL_JSON_LENGTH:
        is_measured = 0 <= length <= _JSON_SLICE_LENGTH
        length = _MAX_ESCAPE_LENGTH * length if is_measured else _estimate_json_length(value, write)
        get_limiter().reserve_bytes(_JSON_PEAK_BYTES_PER_CHARACTER * length)
    is_string = type(value) is str and write is _write_json and len(value) <= _JSON_SLICE_LENGTH
    text = _dump_string(value) if is_string else "".join(write(value, 0))
    return text if len(text) <= MAX_UNTRACKED_LENGTH else get_limiter().track_value(text)


def _dump_string(text: str) -> str:
    """orjson is ten times faster. It gets a copy, since it caches UTF-8 in the string."""
    try:
        return orjson.dumps("".join((text, ""))).decode()
    except orjson.JSONEncodeError:  # A lone surrogate, which the tokenizer will report.
        return json.dumps(text, ensure_ascii=False)


def _estimate_json_length(value: Any, write: Callable[[Any, int], Sequence[str]]) -> int:
    # For strings, lists and objects, this loop is several times faster than `estimate_size`.
    limiter, character_count, items = get_limiter(), 0, [value]
    for item in items:  # The list grows as containers are visited.
        if isinstance(item, str):
            character_count += len(item)
            continue
        if isinstance(item, dict):
            items += item
            items += item.values()
        elif isinstance(item, (list, tuple)):
            items += item
        else:
            character_count += limiter.estimate_size(item) - 4
        if 4 * len(items) > limits.MAX_PROMPT_CHARACTERS:
            break
    character_count += 4 * len(items)
    if limiter.check_size(character_count) <= _JSON_SLICE_LENGTH:
        return _MAX_ESCAPE_LENGTH * character_count
    # The worst case would reserve far too much, so the added characters are counted.
    for text in limiter.iterate_with_deadline(item for item in items if isinstance(item, str)):
        for start in range(0, len(text), _JSON_SLICE_LENGTH):
            part = text[start : start + _JSON_SLICE_LENGTH]
            character_count += sum(map(len, write(part, 0))) - len(part)
    return character_count


def to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | str | None = None,
    separators: Sequence[str] | None = None,
    sort_keys: bool = False,
) -> str:
    """The `tojson` of `transformers`. Jinja's own filter escapes for HTML and sorts keys."""
    comma, colon = separators or (", " if indent is None else ",", ": ")
    is_compact = len(comma) + len(colon) <= _MAX_SEPARATORS_LENGTH
    if is_compact and indent is None:
        return dump_json(value, _get_json_writer(bool(ensure_ascii), comma, colon, bool(sort_keys)))
    indent = compute_product(" ", indent) if isinstance(indent, int) else indent
    encoder = json.JSONEncoder(ensure_ascii=ensure_ascii, indent=indent, sort_keys=sort_keys)
    encoder.item_separator, encoder.key_separator = comma, colon
    limiter, length = get_limiter(), measure_json.run(id(value), SCRATCH)
    if is_compact and 0 <= length <= _SMALL_JSON_LENGTH and indent in _SHORT_INDENTS:
        return limiter.track_value(encoder.encode(value))  # Unlike `iterencode`, this runs in C.
    pieces = limiter.open_output()
    for piece in limiter.iterate_with_deadline(encoder.iterencode(value)):
        pieces.append(piece if len(piece) <= MAX_UNTRACKED_LENGTH else limiter.track_value(piece))
    return limiter.close_output(pieces)
