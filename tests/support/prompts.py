"""A model with embedding prompts, and the rows that any engine must give with a prompt."""

from itertools import product

from tests.support.model_directories import make_byte_level_tokenizer, write_model

PROMPTS = {"query": "q: ", "passage": "passage: ", "document": None}
_TEXTS = ["", "ing it", "  né 🦀 ok", "世界, a b", "The ferry leaves at dawn, or at noon. " * 6]
_UNIT_CODECS = {"char": ("utf-32-le", 4), "byte": ("utf-8", 1), "utf16": ("utf-16-le", 2)}


def write_prompted_model(directory):
    return write_model(
        directory,
        make_byte_level_tokenizer(),
        config_sentence_transformers={"prompts": PROMPTS, "default_prompt_name": "query"},
        tokenizer_config={"chat_template": "{{ messages[0].content }}"},
    )


def _get_expected_tokens(reference, prompt, text, unit):
    """The prompt's tokens and the text's. Each is an id, offsets and a word id."""
    encoding = reference.encode(prompt + text, add_special_tokens=False)
    count = sum(end <= len(prompt) for _, end in encoding.offsets)
    codec, width = _UNIT_CODECS[unit]
    offsets = [
        [len(text[: max(offset - len(prompt), 0)].encode(codec)) // width for offset in span]
        for span in encoding.offsets
    ]
    words = [-1] * count + [word - encoding.word_ids[count] for word in encoding.word_ids[count:]]
    tokens = list(zip(encoding.ids, offsets, words, strict=True))
    return tokens[:count], tokens[count:]


def assert_prompts_exact(tokenizer, encode):
    """`encode` is a method of `tokenizer`, or a function that calls one."""

    def get_rows(*inputs, **options):
        options |= {"return_offsets_mapping": True, "return_word_ids": True, "padding": True}
        batch = encode(*inputs, **options, return_special_tokens_mask=True)
        names = "input_ids", "offset_mapping", "word_ids", "special_tokens_mask"
        rows = zip(*(batch[name].tolist() for name in names), strict=True)
        return [[token[:3] for token in zip(*row, strict=True) if not token[3]] for row in rows]

    for prompt, unit in product(["query: ", "é😀 read"], _UNIT_CODECS):
        options = {"prompt": prompt, "offset_unit": unit}
        parts = [_get_expected_tokens(tokenizer.reference, prompt, text, unit) for text in _TEXTS]
        rows = [head + tail for head, tail in parts]
        assert get_rows(_TEXTS, **options) == rows
        ids = [tokenizer.reference.encode(prompt + text).ids for text in _TEXTS]
        assert [row.tolist() for row in encode(_TEXTS, **options).rows()] == ids
        assert tokenizer.count(_TEXTS, **options).counts.tolist() == list(map(len, ids))
        second = _get_expected_tokens(tokenizer.reference, "", "b c", unit)[1]
        assert get_rows(_TEXTS, "b c", **options) == [row + second for row in rows]

        options["max_length"] = 20 + tokenizer.reference.num_special_tokens_to_add(False)
        assert get_rows(_TEXTS, **options) == [row[:20] for row in rows]
        assert get_rows(_TEXTS, **options, truncation_side="left") == [row[-20:] for row in rows]
        options |= {"return_overflowing_tokens": True, "stride": 3}
        for side, step in (("right", 1), ("left", -1)):
            windows = [
                [
                    head + tail[::step][start : start + 20 - len(head)][::step]
                    for start in range(0, max(len(tail) - 3, 1), 17 - len(head))
                ]
                for head, tail in parts
            ]
            expected = [window for group in windows for window in group]
            assert get_rows(_TEXTS, **options, truncation_side=side) == expected
            assert tokenizer.count(_TEXTS, **options).windows.tolist() == list(map(len, windows))
