"""Columns as texts, and a batch as rows, as a table and as a dict."""

import copy
import pickle
import pprint
import sys
import threading
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import orjson
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import safetensors.numpy

from tests.support.loading import load_shared_model
from tests.support.oracle import ALL_OUTPUTS, assert_batches_equal
from tokenport import InvalidRequestError, InvalidTextError, TokenportError

TEXTS = ["plain", "", "café au lait, longer than a view holds", "漢字\0", "😀 " * 40]


@pytest.fixture
def bert():
    return load_shared_model("bert-base-uncased")[0]


class ArrowInterfaceOnly:
    def __arrow_c_array__(self, requested_schema=None):
        return pa.array(TEXTS).__arrow_c_array__(requested_schema)


def test_every_column_type_encodes_like_a_list(bert):
    columns = [ArrowInterfaceOnly(), deque(TEXTS), pa.array(TEXTS).dictionary_encode()]
    for dtype in (pa.string(), pa.large_string(), pa.string_view()):
        array = pa.array([None, "before", *TEXTS, None], dtype)
        columns += [array[2:-1], pa.chunked_array([array[2:4], array[:0], array[4:-1]])]
    columns += [pd.Series(TEXTS, dtype=dtype) for dtype in (object, "str", "category")]
    columns += [pl.Series(TEXTS, dtype=dtype) for dtype in (pl.String, pl.Categorical)]
    columns += [pd.Index(TEXTS), pd.Series(TEXTS).values]
    expected, chunks = bert.encode(TEXTS, TEXTS, **ALL_OUTPUTS), bert.chunk(TEXTS, max_length=9)
    for column in columns:
        assert_batches_equal(bert.encode(column, column, **ALL_OUTPUTS), expected)
        assert bert.count(column).counts.tolist() == bert.count(TEXTS).counts.tolist()
        assert bert.chunk(column, max_length=9) == chunks


def test_columns_with_no_rows_or_no_bytes(bert):
    for column in (pa.array([]), pa.chunked_array([], pa.string()), pd.Series([]), pl.Series([])):
        assert bert.encode(column).rows() == []
    assert bert.count(pl.Series(["", ""])).counts.tolist() == [2, 2]


def test_column_of_words_encodes_like_a_list(bert):
    words, options = [["tokenizing", "works"], [], ["é"]], {"is_split_into_words": True}
    expected = bert.encode(words, words, **options, **ALL_OUTPUTS)
    for column in (pa.array([["x"], *words])[1:], pl.Series(words), pd.Series(words)):
        assert_batches_equal(bert.encode(column, column, **options, **ALL_OUTPUTS), expected)


@pytest.mark.parametrize(
    ("column", "as_words", "message"),
    [
        (pa.chunked_array([["a"], ["b", None]]), False, r"texts\[2\]: must be a string, not null"),
        (pa.array([None, "a", None])[1:], False, r"texts\[1\]: .* not null"),
        (pa.nulls(1), False, r"texts\[0\]: .* not null"),
        (pa.DictionaryArray.from_arrays([0, 1], ["a", None]), False, r"texts\[1\]: .* not null"),
        (pd.Series(["a", np.nan]), False, r"texts\[1\]: .* not null"),
        (pd.Series(["a", 1]), False, r"texts\[1\]: must be a string, not int"),
        (pl.Series(["a", None]), False, r"texts\[1\]: .* not null"),
        (pl.Series([1]), False, "texts: must be a column of strings, not of int64"),
        (pl.DataFrame({"text": ["a"]}), False, "give one of its columns"),
        (pd.DataFrame({"text": ["a"]}), False, "give one of its columns"),
        (pa.array(["a"]), True, "must be a column of lists of words"),
        (pa.array([["a"], None]), True, r"texts\[1\]: must be a list of words, not null"),
        (pa.array([["a"], [], ["b", None]]), True, r"texts\[2\]\[1\]: .* not null"),
    ],
)
def test_invalid_column_error_names_the_row(bert, column, as_words, message):
    with pytest.raises(InvalidRequestError, match=message):
        bert.encode(column, is_split_into_words=as_words)


def test_column_bytes_are_validated_as_utf8(bert):
    with pytest.raises(InvalidTextError, match=r"texts\[1\]: not valid UTF-8"):
        bert.encode(pa.array([b"a", b"\xf0"]).view(pa.string()))


@pytest.mark.parametrize("padding", [False, True])
@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_rows_and_arrow_table_match_the_batch(bert, padding, dtype):
    options = {"padding": padding, "dtype": dtype, "max_length": 4, "return_offsets_mapping": True}
    batch = bert.encode(["a b c", "d"], **options)
    ids = [[101, 1037, 1038, 102], [101, 1040, 102, 0][: 3 + padding]]
    assert [row.tolist() for row in batch.rows("input_ids")] == ids
    assert batch.rows("offset_mapping")[0].tolist() == [[0, 0], [0, 1], [2, 3], [0, 0]]
    table = batch.to_arrow()
    table.validate(full=True)
    names = "input_ids", "attention_mask", "offset_mapping"
    expected = {name: [row.tolist() for row in batch.rows(name)] for name in names}
    assert table.to_pydict() == expected | {"truncated": [True, False]}
    assert table["input_ids"].type == pa.list_(pa.type_for_alias(dtype))
    windows = bert.encode(["a b c", "d"], **options, return_overflowing_tokens=True).to_arrow()
    assert windows["overflow_to_sample_mapping"].to_pylist() == [0, 0, 1]
    assert len(bert.encode([], **options).to_arrow()) == 0
    for name, message in (("truncated", "has no rows"), ("word_ids", "has only input_ids")):
        with pytest.raises(InvalidRequestError, match=message):
            batch.rows(name)


def test_batch_of_a_bare_string_rejects_len_and_is_otherwise_a_dict(bert):
    batch, plain_dict = bert.encode("a b c"), dict(bert.encode(["a b c"]))
    with pytest.raises(TokenportError, match=r"add_special_tokens=False"):
        len(batch)
    assert len(bert.encode(["a b c"])) == len(batch.keys()) == len(batch.items()) == 3
    assert (
        batch
        and list(batch) == [*batch] == list(plain_dict)
        and sorted(batch) == sorted(plain_dict)
    )
    stored = safetensors.numpy.load(safetensors.numpy.save(batch))
    clones = pickle.loads(pickle.dumps(batch)), copy.deepcopy(batch)
    for copied in (dict(batch), dict(**batch), batch | {}, stored, *clones):
        assert_batches_equal({name: copied[name] for name in plain_dict}, plain_dict)
    assert [clone.device for clone in clones] == ["cpu", "cpu"]
    numpy = orjson.OPT_SERIALIZE_NUMPY
    assert orjson.dumps(batch, option=numpy) == orjson.dumps(plain_dict, option=numpy)
    assert pprint.pformat(batch, width=10) == repr(plain_dict)


def test_column_is_read_while_another_thread_imports_pandas(bert, tmp_path, monkeypatch):
    column, started = pa.chunked_array([["a"]]), threading.Event()
    monkeypatch.setitem(sys.modules, "import_gate", SimpleNamespace(started=started, pandas=pd))
    (tmp_path / "pandas.py").write_text(
        "import time, import_gate; import_gate.started.set(); time.sleep(0.2)\n"
        "Index, api = import_gate.pandas.Index, import_gate.pandas.api"
    )
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "pandas")
    with ThreadPoolExecutor() as pool:
        pool.submit(__import__, "pandas")
        assert started.wait(30)
        assert bert.count(column).counts.tolist() == [3]
