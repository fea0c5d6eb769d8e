"""Compares a model, called with no options, to a tokenizer of `transformers`."""

from itertools import pairwise

SENTENCES = ["The tide came in, didn't it?", "Très bien: 1,024 boats.", "No"]


def get_rows(batch, name="input_ids"):
    return [batch[name][start:end].tolist() for start, end in pairwise(batch["row_offsets"])]


def assert_same_settings(info, auto_tokenizer):
    assert info.special_tokens == auto_tokenizer.special_tokens_map
    assert info.padding_side == auto_tokenizer.padding_side
    assert info.truncation_side == auto_tokenizer.truncation_side
    assert info.takes_type_ids == ("token_type_ids" in auto_tokenizer.model_input_names)
    assert info.split_special_tokens == auto_tokenizer.split_special_tokens
    assert auto_tokenizer.pad_token_id in (None, info.pad_token_id)
    assert info.chat_templates.get("default") == auto_tokenizer.chat_template


def assert_same_results(tokenizer, auto_tokenizer, texts=SENTENCES):
    assert_same_settings(tokenizer.info, auto_tokenizer)
    texts = [*texts, "".join(auto_tokenizer.all_special_tokens) + "."]
    assert get_rows(tokenizer.encode(texts)) == auto_tokenizer(texts)["input_ids"]
    batch, expected = tokenizer.encode(texts, texts[::-1]), auto_tokenizer(texts, texts[::-1])
    assert get_rows(batch) == expected["input_ids"]
    types = get_rows(batch, "token_type_ids") if "token_type_ids" in batch else None
    assert types == expected.get("token_type_ids")
