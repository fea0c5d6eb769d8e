"""All calls into CPython's object API. Kernels hold the GIL, and pass an object as its address."""

import codecs
import ctypes
from collections.abc import Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from tokenport.jit.intrinsics import Int, emit_call, intrinsic
from tokenport.jit.spans import INT, U8, WORD, Span, SpanValue, make_span
from tokenport.runtime.supervision import release_memory, reserve_memory

# In every build of CPython, a list ends with the address of its items and their capacity.
_ITEMS_OFFSET = list.__basicsize__ - 16
_DECODE_BATCH_BYTES = 1 << 20
_OBJECT, _VOID = cgutils.voidptr_t, ir.VoidType()
_SIZE, _ADDRESS = ctypes.c_ssize_t, ctypes.c_void_p

_allocate_string = ctypes.PYFUNCTYPE(ctypes.py_object, _SIZE, ctypes.c_uint32)(
    ("PyUnicode_New", ctypes.pythonapi)
)
_copy_characters = ctypes.PYFUNCTYPE(_SIZE, _ADDRESS, _SIZE, ctypes.py_object, _SIZE, _SIZE)(
    ("PyUnicode_CopyCharacters", ctypes.pythonapi)
)


def decode_utf8(utf8: U8) -> str:
    """Decodes in batches, so as not to hold the GIL. Over 1 MiB, `utf8` must be valid UTF-8."""
    if len(utf8) <= _DECODE_BATCH_BYTES:
        reserve_memory(4 * len(utf8))
        return str(utf8.data, "utf-8", "replace")
    lead = int(utf8.max())
    max_code = 0x7F if lead < 0x80 else 0xFF if lead < 0xC4 else 0xFFFF if lead < 0xF0 else 0x10FFFF
    string_bytes = len(utf8) * (1 if max_code <= 0xFF else 2 if max_code <= 0xFFFF else 4)
    reserve_memory(2 * string_bytes)
    starts = range(0, len(utf8), _DECODE_BATCH_BYTES)
    batches = (utf8[start : start + _DECODE_BATCH_BYTES].tobytes() for start in starts)
    text = _join_strings(list(codecs.iterdecode(batches, "utf-8", "replace")), max_code)
    release_memory(string_bytes)
    return text


def _join_strings(strings: Sequence[str], max_code: int) -> str:
    """`max_code` is the lowest of 0x7F, 0xFF, 0xFFFF and 0x10FFFF that no character exceeds."""
    # Only a string with a single reference may be written to, and a debugger copies variables.
    only_reference: list[str] = [_allocate_string(sum(map(len, strings)), max_code)]
    position = 0
    for string in strings:
        position += _copy_characters(id(only_reference[0]), position, string, 0, len(string))
    return only_reference[0]


def _call_api(builder: Any, name: str, result_type: Any, address: Int, *args: Any) -> Any:
    """Emits `name(object, *args)` for the object at `address`."""
    return emit_call(builder, name, result_type, builder.inttoptr(address, _OBJECT), *args)


def _call_if_type(builder: Any, type_name: str, name: str, address: Int, *args: Any) -> Any:
    """As `_call_api` if the object's type is exactly `type_name`; otherwise the result is -1."""
    api = builder.numba_context.get_python_api(builder)
    result = cgutils.alloca_once_value(builder, WORD(-1))
    object_type = api.get_type(builder.inttoptr(address, _OBJECT))
    with builder.if_then(builder.icmp_unsigned("==", object_type, api.get_c_object(type_name))):
        builder.store(_call_api(builder, name, WORD, address, *args), result)
    return builder.load(result)


def _set_item(builder: Any, items: Int, index: Int, item: Any) -> None:
    """Emits `items[index] = item`, which steals the reference. A null raises MemoryError."""
    with builder.if_then(cgutils.is_null(builder, item), likely=False):
        builder.numba_context.call_conv.return_user_exc(builder, MemoryError, ())
    _call_api(builder, "PyList_SetItem", INT, items, index, item)


@intrinsic(types.int64)
def get_list_length(builder: Any, address: Int) -> Any:
    """-1 unless the object's type is exactly `list`."""
    return _call_if_type(builder, "PyList_Type", "PyList_Size", address)


@intrinsic(types.int64)
def get_int_value(builder: Any, address: Int) -> Any:
    """-1 unless the object's type is exactly `int` and its value fits in int64."""
    overflow = cgutils.alloca_once(builder, INT)
    return _call_if_type(builder, "PyLong_Type", "PyLong_AsLongLongAndOverflow", address, overflow)


@intrinsic(types.int64)
def get_list_item(builder: Any, address: Int, index: Int) -> Any:
    return builder.ptrtoint(_call_api(builder, "PyList_GetItem", _OBJECT, address, index), WORD)


@intrinsic(types.int64)
def get_tuple_item(builder: Any, address: Int, index: Int) -> Any:
    return builder.ptrtoint(_call_api(builder, "PyTuple_GetItem", _OBJECT, address, index), WORD)


@intrinsic(types.UniTuple(types.int64, 3))
def get_string_layout(builder: Any, address: Int) -> Any:
    """A string's length, the address of its characters, and the bytes of each (0 for ASCII).

    The length is -1 if the object is not a string. `PyUnicode_AsUTF8AndSize` would be simpler,
    but caches a UTF-8 copy in each of the caller's strings.
    """
    length = _call_api(builder, "PyUnicode_GetLength", WORD, address)
    start, width = (cgutils.alloca_once_value(builder, WORD(0)) for _ in range(2))
    with builder.if_else(builder.icmp_signed("<", length, WORD(0))) as (on_error, on_string):
        with on_error:
            emit_call(builder, "PyErr_Clear", _VOID)
        with on_string:
            api = builder.numba_context.get_python_api(builder)
            string = builder.inttoptr(address, _OBJECT)
            _, data, _, char_bytes, is_ascii, _ = api.string_as_string_size_and_kind(string)
            builder.store(builder.ptrtoint(data, WORD), start)
            is_wide = cgutils.is_null(builder, is_ascii)
            builder.store(builder.select(is_wide, builder.zext(char_bytes, WORD), WORD(0)), width)
    return cgutils.pack_array(builder, [length, builder.load(start), builder.load(width)])


@intrinsic(Span(types.uint8))
def view_bytes(builder: Any, address: Int) -> Any:
    """The content of a `bytes` object."""
    data = _call_api(builder, "PyBytes_AsString", _OBJECT, address)
    return make_span(builder, data, _call_api(builder, "PyBytes_Size", WORD, address))


@intrinsic(types.none)
def store_string(builder: Any, items: Int, index: Int, utf8: SpanValue) -> None:
    """`items[index] = utf8.decode(errors="replace")`."""
    errors = builder.numba_context.insert_const_string(builder.module, "replace")
    item = emit_call(builder, "PyUnicode_DecodeUTF8", _OBJECT, utf8.data, utf8.length, errors)
    _set_item(builder, items, index, item)


@intrinsic(types.none)
def store_bytes(builder: Any, items: Int, index: Int, content: SpanValue) -> None:
    """`items[index] = bytes(content)`."""
    item = emit_call(builder, "PyBytes_FromStringAndSize", _OBJECT, content.data, content.length)
    _set_item(builder, items, index, item)


@intrinsic(types.int64)
def store_list(builder: Any, items: Int, index: Int, length: Int) -> Any:
    """Stores a new list at `items[index]` and returns it. The kernel must set all of its items."""
    item = emit_call(builder, "PyList_New", _OBJECT, length)
    _set_item(builder, items, index, item)
    return builder.ptrtoint(item, WORD)


@intrinsic(Span(types.int64))
def view_list_items(builder: Any, address: Int) -> Any:
    """A list's own array of item addresses. It is valid until any Python code runs."""
    field = builder.add(address, WORD(_ITEMS_OFFSET))
    items = builder.load(builder.inttoptr(field, WORD.as_pointer().as_pointer()))
    return make_span(builder, items, _call_api(builder, "PyList_Size", WORD, address))


@intrinsic(types.int64)
def add_reference(builder: Any, address: Int) -> Any:
    """Increments the object's reference count, and returns `address`."""
    _call_api(builder, "Py_IncRef", _VOID, address)
    return address


@intrinsic(types.UniTuple(types.int64, 3))
def get_next_entry(builder: Any, address: Int, position: Int) -> Any:
    """Returns the next `position`, and the addresses of a dictionary key and value or 0."""
    slots = [cgutils.alloca_once_value(builder, value) for value in (position, WORD(0), WORD(0))]
    _call_api(builder, "PyDict_Next", INT, address, *slots)
    return cgutils.pack_array(builder, [builder.load(slot) for slot in slots])
