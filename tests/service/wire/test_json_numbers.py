from itertools import pairwise

import numpy as np
import orjson
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tokenport import LimitError
from tokenport_service.wire.json.numbers import dump_rows

pytestmark = pytest.mark.bounds
NUMBERS = st.integers(-1, 9) | st.integers(0, 300_000) | st.integers(-(2**31), 2**31 - 1)


def serialize(rows, dtype=np.int32, limit=1 << 30, item_shape=()):
    values = np.array([item for row in rows for item in row], dtype).reshape(-1, *item_shape)
    (text,) = dump_rows(values, np.cumsum([0, *map(len, rows)], dtype=np.int64), limit).buffers
    return bytes(text)


@settings(derandomize=True, deadline=None)
@given(st.lists(st.lists(NUMBERS)), st.sampled_from([np.int32, np.int64]))
def test_rows_match_orjson(rows, dtype):
    assert serialize(rows, dtype) == orjson.dumps(rows)


@settings(derandomize=True, deadline=None)
@given(st.lists(st.lists(st.tuples(NUMBERS, NUMBERS))))
def test_pairs_match_orjson(rows):
    assert serialize(rows, item_shape=(2,)) == orjson.dumps(rows)


def test_numbers_up_to_a_million_and_digit_boundaries_match_orjson():
    boundaries = [
        sign * 10**power + step for power in range(10) for step in (-1, 0) for sign in (1, -1)
    ]
    numbers = [
        *range(1_100_000),
        *boundaries,
        *range(9_999, 10**7, 10**4),
        *range(9_999_900, 10**7 + 99),
    ]
    rows = [numbers[a:b] for a, b in pairwise(range(0, len(numbers) + 1001, 1001))]
    assert serialize(rows) == orjson.dumps(rows)


@pytest.mark.parametrize("rows", [[[-(2**31)] * 99], [[]] * 99, [[1] * 99]])
def test_size_limit_is_exact(rows):
    text = orjson.dumps(rows)
    assert serialize(rows, limit=len(text)) == text
    for limit in range(len(text)):
        with pytest.raises(LimitError):
            serialize(rows, limit=limit)
