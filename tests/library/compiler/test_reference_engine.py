"""Models without kernels reserve their memory in small steps, and can be stopped between them."""

from contextvars import copy_context
from itertools import accumulate

import pytest
from tokenizers import normalizers, pre_tokenizers

from tests.support.loading import make_letter_tokenizer
from tests.support.oracle import save_tokenizer
from tokenport import LimitError, Tokenizer
from tokenport.runtime.supervision import supervisor


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    reference = make_letter_tokenizer()
    reference.normalizer = normalizers.NFKC()
    reference.pre_tokenizer = pre_tokenizers.FixedLength(1000)
    return Tokenizer.load(save_tokenizer(reference, tmp_path_factory.mktemp("model")))


def record_reservations(tokenizer, texts, max_bytes=1 << 40):
    sizes = []

    def record_size(size):
        sizes.append(size)
        if sum(sizes) > max_bytes:
            raise LimitError("stopped")

    context = copy_context()
    context.run(supervisor.set, record_size)
    context.run(tokenizer.count, texts)
    return sizes


@pytest.mark.parametrize("texts", [["a" * 1000] * 1000, [""] * 200_000], ids=["long", "empty"])
def test_peak_reservation_is_bounded_for_many_texts(tokenizer, texts):
    assert 50 << 20 < max(accumulate(record_reservations(tokenizer, texts))) < 80 << 20


def test_normalizer_expansion_is_reserved_before_encoding(tokenizer):
    assert record_reservations(tokenizer, "漢" * 30_000, max_bytes=100 << 20)
    with pytest.raises(LimitError, match="stopped"):
        record_reservations(tokenizer, "\ufdfa" * 30_000, max_bytes=100 << 20)
