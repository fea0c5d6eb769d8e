"""The expected result of a call: that of the reference library, with its known bugs corrected."""

from itertools import accumulate, chain
from pathlib import Path

import numpy as np
import tokenizers
from huggingface_hub import hf_hub_download

ALL_OUTPUTS = {
    "return_token_type_ids": True,
    "return_special_tokens_mask": True,
    "return_offsets_mapping": True,
    "return_sequence_ids": True,
    "return_word_ids": True,
}
_FLAGS = {"offset_mapping": "return_offsets_mapping"}


class Oracle:
    """Reads `tokenizer.json` without Tokenport's loader, so a loading bug changes only one side.

    It ignores config files, so it suits only models whose configs leave the pipeline unchanged.
    """

    def __init__(self, source):
        file = Path(source, "tokenizer.json")
        file = file if file.exists() else hf_hub_download(source, "tokenizer.json")
        self.reference = tokenizers.Tokenizer.from_file(str(file))
        self.reference.no_padding()
        self.reference.no_truncation()

    def encode(self, texts, pairs=None, **options):
        """Takes the options of `Tokenizer.encode`, and applies none of the model's defaults."""
        reference, windows = self.reference, options.get("return_overflowing_tokens", False)
        reference.encode_special_tokens = options.get("split_special_tokens", False)
        reference.no_truncation()
        strategy = options.get("truncation", "max_length" in options)
        if strategy:
            reference.enable_truncation(
                options["max_length"],
                stride=options.get("stride", 0) * windows,
                strategy="longest_first" if strategy is True else strategy,
                direction=options.get("truncation_side", "right"),
            )
        inputs = texts if pairs is None else list(zip(texts, pairs, strict=True))
        encodings = reference.encode_batch(
            inputs,
            is_pretokenized=options.get("is_split_into_words", False),
            add_special_tokens=options.get("add_special_tokens", True),
        )
        rows, samples = [], []
        for index, first in enumerate(encodings):
            for window in [first, *first.overflowing] if windows else [first]:
                rows.append(
                    _build_row(window, first, sliding_sequence=int(strategy == "only_second"))
                )
                samples.append(index)
                if options.get("offset_unit", "char") != "char":
                    _convert_offsets(
                        rows[-1], [texts[index], pairs and pairs[index]], options["offset_unit"]
                    )
        batch = _build_tensors(rows, options)
        if windows:
            batch["overflow_to_sample_mapping"] = np.array(samples, np.int64)
        elif strategy:
            reference.no_truncation()
            untruncated = reference.encode_batch(
                inputs,
                options.get("is_split_into_words", False),
                options.get("add_special_tokens", True),
            )
            batch["truncated"] = np.array(
                [len(a) > len(b) for a, b in zip(untruncated, encodings, strict=True)], bool
            )
        return batch

    def shifts_offsets(self, text):
        """Whether the reference shifts offsets, as it does after deleting a first character."""
        normalizer = self.reference.normalizer
        if "Precompiled" not in str(normalizer):
            return False
        ends = {token.content[-1] for token in self.reference.get_added_tokens_decoder().values()}
        return any(
            (before in ends or not before) and not normalizer.normalize_str(char)
            for before, char in zip(["", *text], text, strict=False)
            if not char.isprintable()
        )


def _build_row(window, first, sliding_sequence):
    """Derives the labels of `window` from `first`, by shortening `sliding_sequence`."""
    labelled = zip(first.sequence_ids, first.special_tokens_mask, strict=True)
    sequences = [-1 if special else sequence_id for sequence_id, special in labelled]
    types = first.type_ids
    if len(window) < len(first):
        start = sequences.index(sliding_sequence)
        for labels in (sequences, types):
            del labels[start : start + len(first) - len(window)]
    return {
        "input_ids": window.ids,
        "attention_mask": window.attention_mask,
        "token_type_ids": types,
        "special_tokens_mask": window.special_tokens_mask,
        "sequence_ids": sequences,
        "word_ids": [-1 if word is None else word for word in window.word_ids],
        "offset_mapping": window.offsets,
    }


def _convert_offsets(row, sides, unit):
    codec, size = ("utf-8", 1) if unit == "byte" else ("utf-16-le", 2)
    positions = [
        [0, *accumulate(len(char.encode(codec)) // size for char in text or "")] for text in sides
    ]
    spans = zip(row["offset_mapping"], row["sequence_ids"], strict=True)
    row["offset_mapping"] = [
        (positions[side][start], positions[side][end]) for (start, end), side in spans
    ]


def _build_tensors(rows, options):
    pad_values = {
        "input_ids": options.get("pad_token_id"),
        "attention_mask": 0,
        "token_type_ids": 0,
        "special_tokens_mask": 1,
        "sequence_ids": -1,
        "word_ids": -1,
        "offset_mapping": (0, 0),
    }
    lengths = [len(row["input_ids"]) for row in rows]
    padding, multiple = options.get("padding"), options.get("pad_to_multiple_of", 1)
    width = options["max_length"] if padding == "max_length" and rows else max(lengths, default=0)
    width = -(-width // multiple) * multiple
    batch = {} if padding else {"row_offsets": np.cumsum([0, *lengths])}
    for name, pad_value in pad_values.items():
        if not options.get(
            _FLAGS.get(name, f"return_{name}"), name in ("input_ids", "attention_mask")
        ):
            continue
        field_rows = [row[name] for row in rows]
        if padding:
            pads = ([pad_value] * (width - len(values)) for values in field_rows)
            left = options.get("padding_side") == "left"
            field_rows = [
                pad + values if left else values + pad
                for values, pad in zip(field_rows, pads, strict=True)
            ]
        shape = (len(rows), width) if padding else (sum(lengths),)
        tensor = np.array(list(chain.from_iterable(field_rows)), options.get("dtype", "int32"))
        batch[name] = tensor.reshape((*shape, 2) if name == "offset_mapping" else shape)
    return batch


def assert_batches_equal(actual, expected, note=""):
    assert actual.keys() == expected.keys(), note
    for name in sorted(expected, key=lambda name: name != "input_ids"):
        np.testing.assert_array_equal(actual[name], expected[name], f"{name} {note}", strict=True)


def assert_matches_oracle(tokenizer, oracle, texts, pairs=None, **options):
    assert_batches_equal(
        tokenizer.encode(texts, pairs, **options),
        oracle.encode(texts, pairs, **options),
        str(options),
    )


def assert_texts_exact(tokenizer, oracle, texts, **options):
    """Covers the three kernel paths: ids only, with offsets, and with word ids."""
    shifted = [text for text in texts if oracle.shifts_offsets(text)]
    assert_matches_oracle(tokenizer, oracle, shifted, return_word_ids=True, **options)
    texts = [text for text in texts if text not in shifted]
    expected = oracle.encode(texts, **ALL_OUTPUTS, **options)
    for requested in ({}, {"return_offsets_mapping": True}, ALL_OUTPUTS):
        actual = tokenizer.encode(texts, **requested, **options)
        assert len(actual) == 3 + len(requested)
        for name, tensor in actual.items():
            if not np.array_equal(tensor, expected[name]):
                _report_first_mismatch(texts, name, actual, expected)


def _report_first_mismatch(texts, name, actual, expected):
    for index, text in enumerate(texts):
        actual_row, expected_row = (
            batch[name][slice(*batch["row_offsets"][index : index + 2])].tolist()
            for batch in (actual, expected)
        )
        assert actual_row == expected_row, f"{name} of text {index}, {text[:300]!a}"
    raise AssertionError(name)


def save_tokenizer(tokenizer: tokenizers.Tokenizer, directory):
    tokenizer.save(str(directory / "tokenizer.json"))
    return directory
