"""Every test model, accelerated. Each pipeline that transformers builds is compiled anew."""

import pytest
from transformers import AutoTokenizer

from tests.support.data import MODELS, get_model_source, load_tricky_texts
from tokenport import accelerate


@pytest.mark.parametrize("model", MODELS)
def test_results_are_those_of_auto_tokenizer(model):
    original = AutoTokenizer.from_pretrained(get_model_source(model))
    original.pad_token = original.pad_token or original.convert_ids_to_tokens(0)
    accelerated, texts = accelerate(original), [text[:300] for text in load_tricky_texts()]
    assert list(map(accelerated, texts)) == list(map(original, texts))
    options = {"padding": True, "truncation": True, "max_length": 32}
    assert accelerated(texts, texts[::-1], **options) == original(texts, texts[::-1], **options)
    actual, expected = accelerated(texts), original(texts)
    for row in range(len(texts)):
        assert (actual.tokens(row), actual.word_ids(row)) == (
            expected.tokens(row),
            expected.word_ids(row),
        )
    for skip in (True, False):
        ids = expected["input_ids"]
        assert accelerated.batch_decode(ids, skip) == original.batch_decode(ids, skip)
