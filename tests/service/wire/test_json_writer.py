"""Output that is serialized in batches equals that of one `orjson.dumps` call."""

from itertools import pairwise

import numpy as np
import orjson
import pytest

from tokenport import LimitError
from tokenport_service.wire.json.writer import dump_json, dump_strings, dump_tokens


def serialize(value):
    return b"".join(dump_json({"a": value, "b": [value]}))


@pytest.mark.parametrize(
    "texts", [[], [""] * 9000, ['é"\0' * 700_000], ["a", "🦀" * 20_000] * 60], ids=len
)
def test_strings_match_orjson(texts):
    assert serialize(dump_strings(texts, 1 << 30)) == orjson.dumps({"a": texts, "b": [texts]})


@pytest.mark.parametrize("offsets", [[0], [0, 0], [0, 2, 2, 40_000]])
def test_token_rows_match_orjson(offsets):
    ids, rows = np.arange(offsets[-1]), [list(range(*row)) for row in pairwise(offsets)]
    assert serialize(dump_tokens(ids, orjson.dumps, 1 << 30, np.array(offsets))) == serialize(rows)
    assert serialize(dump_tokens(ids, orjson.dumps, 1 << 30)) == serialize(ids)


def test_serialization_stops_at_size_limit():
    with pytest.raises(LimitError, match="--max-reply-bytes"):
        dump_tokens(np.broadcast_to(1, 1 << 40), orjson.dumps, 1000)
