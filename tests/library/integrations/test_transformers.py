import copy
import json
import logging
import pickle
import random
from functools import cache

import numpy as np
import pytest
from tokenizers import AddedToken, models, normalizers, pre_tokenizers, processors, trainers
from transformers import AutoTokenizer, BatchEncoding, ByT5Tokenizer, TokenizersBackend

from tests.support.data import get_model_source, load_tricky_texts
from tests.support.loading import make_letter_tokenizer, run_python
from tokenport import InvalidRequestError, Tokenizer, accelerate, patch_transformers

pytestmark = pytest.mark.filterwarnings("ignore:`max_length` is ignored")

MODELS = ["bert-base-uncased", "roberta-base", "t5-small"]
TEXTS = [
    "Who came in?",
    "The tide came in over the flats, 🦉 and <mask> all.",
    "",
    "a  b\n語 [MASK]",
]
FIELDS = (
    *("ids", "type_ids", "tokens", "word_ids", "sequence_ids", "offsets", "attention_mask"),
    *("special_tokens_mask", "n_sequences"),
)


@cache
def load_pair(model):
    original = AutoTokenizer.from_pretrained(get_model_source(model))
    return original, accelerate(original)


def make_small_pair():
    original = TokenizersBackend(
        tokenizer_object=make_letter_tokenizer("A"), unk_token="[UNK]", pad_token="[UNK]"
    )
    return original, accelerate(original)


@pytest.fixture
def fallbacks(monkeypatch):
    """The inherited methods that accelerated tokenizers have called, by name."""
    calls = []

    def wrap_method(name, inherited):
        def record_call(self, *args, **keywords):
            if "_tracker" in vars(self):
                calls.append(name)
            return inherited(self, *args, **keywords)

        monkeypatch.setattr(TokenizersBackend, name, record_call)

    for name in ("_encode_plus", "_decode"):
        wrap_method(name, vars(TokenizersBackend)[name])
    return calls


@pytest.fixture
def forbid_fallback(fallbacks):
    yield
    assert not fallbacks


def capture_outcome(call, *args, **options):
    """Returns the result with its types and key order, or the error's type and message."""
    try:
        result = call(*args, **options)
    except Exception as error:
        return type(error), str(error)
    items = result.items() if isinstance(result, BatchEncoding) else [(None, result)]
    return [
        (key, repr(v.tolist()), v.dtype) if hasattr(v, "dtype") else (key, v) for key, v in items
    ]


def get_fields(encoding, names=FIELDS):
    return {name: getattr(encoding, name) for name in names}


@pytest.mark.parametrize("model", MODELS)
def test_common_calls_run_in_kernels(model, forbid_fallback):
    original, accelerated = load_pair(model)
    assert (
        isinstance(accelerated, type(original))
        and type(accelerated).__name__ == type(original).__name__
    )
    texts = [text[:300] for text in load_tricky_texts()]
    for args, options in [
        (["Hello, world!"], {}),
        (["tide " * 100], {"verbose": False}),
        (["Who?", "Me."], {"return_tensors": "np"}),
        ([texts], {}),
        ([texts], {"padding": True, "truncation": True, "return_tensors": "np"}),
        ([[("a", "b"), ("c d", "e")]], {"padding": "max_length", "max_length": 12}),
        ([[["Owl", "s"], ["sea"]]], {"is_split_into_words": True, "return_length": True}),
        ([], {"text": "a", "text_target": "b c"}),
    ]:
        assert accelerated(*args, **options).keys() == original(*args, **options).keys()
        assert capture_outcome(accelerated, *args, **options) == capture_outcome(
            original, *args, **options
        )
    assert accelerated.encode("a b", add_special_tokens=False) == original.encode(
        "a b", None, False
    )
    assert list(map(accelerated.tokenize, TEXTS)) == list(map(original.tokenize, TEXTS))
    ids = original(texts, padding=True, return_tensors="np")["input_ids"]
    for rows in (ids, ids.tolist(), list(ids)):
        assert accelerated.batch_decode(rows, True) == original.batch_decode(rows, True)
        assert accelerated.decode(rows[3]) == original.decode(rows[3])


@pytest.mark.parametrize("model", MODELS)
def test_random_calls_give_the_same_results_and_errors(model, fallbacks):
    (original, accelerated), rng = load_pair(model), random.Random(0)
    words = [text.split() for text in TEXTS]
    choices = {
        "add_special_tokens": [False],
        "padding": [True, "max_length", "longest", "wrong"],
        "truncation": [True, True, False, "only_first", "only_second"],
        "max_length": [8, 12, 16, 40],
        "pad_to_multiple_of": [4, None],
        "padding_side": ["left"],
        "split_special_tokens": [True, None],
        "return_tensors": ["np", "np", "pt", "wrong"],
        "return_token_type_ids": [True, False],
        "return_attention_mask": [True, False],
        "return_special_tokens_mask": [True],
        "return_offsets_mapping": [True],
        "return_length": [True],
        "unheard_of": [1, []],
    }
    inputs = [
        *([(text,) for text in (TEXTS, TEXTS[1], "", tuple(TEXTS), [""])] * 3),
        *[(TEXTS, TEXTS[::-1]), (TEXTS[0], TEXTS[1]), ("a", ""), ([["a", "b"], ["c", ""]],)] * 2,
        *[(words,), (words[1],), (words, words), (words[0], words[1])],
        *[([],), (None,), (1,), (TEXTS, "a"), ("a", TEXTS), (TEXTS, ["a"]), (["a", None],)],
        *[("\ud800",), (np.array(TEXTS),), (["a", ("b", "c")],), ([(words[0], words[1])],)],
    ]
    success_count = compiled_count = 0
    for _ in range(300):
        options = {
            name: rng.choice(values) for name, values in choices.items() if rng.random() < 0.25
        }
        args = rng.choice(inputs)
        if rng.random() < (0.8 if args[0] is words or args[0] is words[1] else 0.1):
            options["is_split_into_words"] = True
        for method in ("__call__", "encode"):
            fallbacks.clear()
            actual, expected = (
                capture_outcome(getattr(t, method), *args, **options)
                for t in (accelerated, original)
            )
            assert actual == expected, (args, options)
            success_count += isinstance(expected, list)
            compiled_count += isinstance(expected, list) and not fallbacks
    assert compiled_count > 0.6 * success_count > 100


@pytest.mark.parametrize("model", MODELS)
def test_unusual_ids_decode_as_in_transformers(model, fallbacks):
    original, accelerated = load_pair(model)
    table = np.array([[5, 6], [7, 8]])
    for ids in (
        5,
        [],
        [[]],
        [10**6, 5],
        [-100],
        table,
        table[0],
        table[:0],
        {"input_ids": [5]},
        "a",
    ):
        for options in ({}, {"clean_up_tokenization_spaces": True}):
            for method in ("decode", "batch_decode"):
                actual, expected = (
                    capture_outcome(getattr(t, method), ids, **options)
                    for t in (accelerated, original)
                )
                assert actual == expected
    fallbacks.clear()
    for ids in (5, [5, 6], table, table[0]):
        accelerated.decode(ids)
    assert not fallbacks


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize(
    "options", [{}, {"padding": True}, {"padding": True, "padding_side": "left"}]
)
def test_encodings_are_those_of_the_reference(model, options, forbid_fallback):
    words = [text.split() for text in TEXTS]
    for args, extra_options in [
        ([TEXTS], {}),
        ([TEXTS, TEXTS[::-1]], {}),
        ([words], {"is_split_into_words": True}),
    ]:
        expected, actual = (
            tokenizer(*args, **options, **extra_options) for tokenizer in load_pair(model)
        )
        assert (actual.is_fast, actual.n_sequences) == (True, expected.n_sequences)
        for row in (0, 1, 2, -1):
            for method in ("tokens", "word_ids", "sequence_ids"):
                assert getattr(actual, method)(row) == getattr(expected, method)(row)
            for method in ("char_to_token", "char_to_word", "word_to_tokens", "token_to_chars"):
                assert getattr(actual, method)(row % 4, 1) == getattr(expected, method)(row % 4, 1)
        restored = pickle.loads(pickle.dumps(actual))
        assert type(restored) is BatchEncoding
        for encodings in (actual[0:4], actual.encodings, restored.encodings):
            assert list(map(get_fields, encodings)) == list(map(get_fields, expected.encodings))


@pytest.mark.parametrize("windows", [True, False])
def test_windows_are_those_of_the_reference(windows, forbid_fallback):
    options = {"truncation": "only_second", "max_length": 14, "stride": 2, "padding": True}
    options |= {"return_overflowing_tokens": windows, "return_offsets_mapping": True}
    expected, actual = (t(["Who?"] * 4, TEXTS, **options) for t in load_pair("bert-base-uncased"))
    assert actual == expected and expected[1].overflowing
    for actual_row, expected_row in zip(actual.encodings, expected.encodings, strict=True):
        assert get_fields(actual_row) == get_fields(expected_row)
        assert list(map(get_fields, actual_row.overflowing)) == list(
            map(get_fields, expected_row.overflowing)
        )


def test_result_is_independent_of_later_mutations(forbid_fallback):
    _, accelerated = make_small_pair()
    words = [["a", "b c"]]
    result = accelerated(words, is_split_into_words=True, return_tensors="np")
    words[0].clear()
    result["input_ids"][:] = 0
    accelerated.add_tokens(["b c"])
    assert (result.tokens(), result.word_ids()) == (["a", "b", "c"], [0, 1, 1])


def _set_template(tokenizer):
    template = processors.TemplateProcessing("z $A", special_tokens=[("z", 26)])
    tokenizer._tokenizer.post_processor = template


CHANGES = {
    "tokens": lambda t: t.add_tokens(["b c"]),
    "a known word as a token": lambda t: t.add_tokens([AddedToken("b")]),
    "a pad token": lambda t: t.add_special_tokens({"pad_token": "<pad>"}),
    "tokens of the backend": lambda t: t.backend_tokenizer.add_tokens(["b c"]),
    "a known word on the backend": lambda t: t.backend_tokenizer.add_tokens(["b"]),
    "a normalizer": lambda t: setattr(t.backend_tokenizer, "normalizer", normalizers.Lowercase()),
    "a template": _set_template,
    "the backend": lambda t: setattr(t, "_tokenizer", make_letter_tokenizer("B", "A")),
    "the pad id": lambda t: setattr(t, "pad_token_id", 3),
    "the padding side": lambda t: setattr(t, "padding_side", "left"),
    "the length": lambda t: setattr(t, "model_max_length", 2),
    "the inputs": lambda t: setattr(t, "model_input_names", ["input_ids"]),
}


@pytest.mark.parametrize("change", CHANGES)
def test_changes_take_effect_in_kernels(change, forbid_fallback):
    results = []
    for tokenizer in make_small_pair():
        for _ in range(2):
            before = tokenizer(["A b c abc", "a"], padding=True, truncation=True)
        CHANGES[change](tokenizer)
        results.append(tokenizer(["A b c abc", "a"], padding=True, truncation=True))
        assert results[-1] != before
    assert results[0] == results[1]


def test_a_single_text_may_have_type_ids(forbid_fallback):
    original, _ = make_small_pair()
    template = processors.TemplateProcessing("$A z:2", special_tokens=[("z", 26)])
    original.backend_tokenizer.post_processor = template
    assert accelerate(original)("a", return_token_type_ids=True)["token_type_ids"] == [0, 2]


def test_change_to_a_held_backend_takes_effect(forbid_fallback):
    _, accelerated = make_small_pair()
    backend = accelerated.backend_tokenizer
    assert accelerated.encode("A") == accelerated.encode("A") == [27]
    backend.normalizer = normalizers.Lowercase()
    assert accelerated.encode("A") == [1]


@pytest.mark.parametrize("attribute", ["backend_tokenizer", "_tokenizer"])
def test_change_to_a_held_step_takes_effect(attribute, forbid_fallback):
    original, _ = make_small_pair()
    original.backend_tokenizer.normalizer = normalizers.BertNormalizer(lowercase=False)
    accelerated = accelerate(original)
    normalizer = getattr(accelerated, attribute).normalizer
    assert accelerated.encode("A") == accelerated.encode("A") == [27]
    normalizer.lowercase = True
    assert accelerated.encode("A") == [1]


def test_change_to_a_held_model_takes_effect(forbid_fallback):
    original, _ = make_small_pair()
    vocabulary = {"[UNK]": 0, "a": 1, "##b": 2, "@b": 3}
    original.backend_tokenizer.model = models.WordPiece(vocabulary)
    accelerated = accelerate(original)
    model = accelerated.backend_tokenizer.model
    assert accelerated.encode("ab") == accelerated.encode("ab") == [1, 2]
    model.continuing_subword_prefix = "@"
    assert accelerated.encode("ab") == [1, 3]


@pytest.mark.parametrize("is_copied", [False, True])
def test_replacement_model_of_the_same_size_takes_effect(is_copied, forbid_fallback):
    original, _ = make_small_pair()
    vocabulary = original.get_vocab()
    original.backend_tokenizer.model = models.WordPiece(vocabulary)
    accelerated = copy.deepcopy(accelerate(original)) if is_copied else accelerate(original)
    accelerated.backend_tokenizer.model = models.WordPiece(vocabulary | {"a": 2, "b": 1})
    assert accelerated.encode("a") == [2]


def test_retrained_model_of_the_same_size_takes_effect(forbid_fallback):
    original, _ = make_small_pair()
    original.backend_tokenizer.model = models.BPE()
    accelerated = accelerate(original)
    backend = accelerated.backend_tokenizer
    for text, expected in (("ab", [2]), ("ba", [0, 1])):
        backend.train_from_iterator([text], trainers.BpeTrainer(show_progress=False))
        assert accelerated.encode("ab") == expected


def test_backend_is_not_checked_per_call_until_it_is_exposed(monkeypatch):
    _, accelerated = make_small_pair()
    assert accelerated.convert_tokens_to_ids("b") == accelerated.encode("b")[0] == 2
    monkeypatch.setattr(type(accelerated._tracker), "find_compiled", None)
    assert accelerated.encode("a") == [1]


@pytest.mark.parametrize("split_special_tokens", [False, True])
@pytest.mark.parametrize("text", ["\x01a < b", "a </s>\x01\x01語 < b 🦉", "<unk> <extra_id_0> {"])
def test_unknown_tokens_show_the_matched_text(text, split_special_tokens, forbid_fallback):
    original, accelerated = load_pair("t5-small")
    options = {"split_special_tokens": split_special_tokens}
    assert accelerated.tokenize(text, **options) == original.tokenize(text, **options)
    assert accelerated("x", text, **options).tokens() == original("x", text, **options).tokens()


def test_recompilation_backs_off_for_a_changing_backend(monkeypatch):
    _, accelerated = make_small_pair()
    loads, load = [], Tokenizer.load
    monkeypatch.setattr(Tokenizer, "load", lambda *a, **k: loads.append(1) or load(*a, **k))
    for index in range(40):
        accelerated.add_tokens([f"<{index}>"])
        assert accelerated.encode(f"<{index}>") == [28 + index]
    assert 3 <= len(loads) <= 5


def test_unsupported_pipeline_falls_back_with_a_warning(caplog):
    original, _ = make_small_pair()
    original.backend_tokenizer.pre_tokenizer = pre_tokenizers.FixedLength(1)
    with caplog.at_level(logging.WARNING, "tokenport"):
        assert accelerate(original).encode("ab") == [1, 2]
        assert accelerate(ByT5Tokenizer()).encode("a") == [100, 1]
    assert caplog.text.count("is not accelerated") == 2
    with pytest.raises(InvalidRequestError, match="not str"):
        accelerate("gpt2")


def test_subclass_override_of_encode_plus_takes_precedence(forbid_fallback):
    class UppercaseTokenizer(TokenizersBackend):
        def _encode_plus(self, text, **options):
            return super()._encode_plus(text.upper(), **options)

    accelerated = accelerate(UppercaseTokenizer(tokenizer_object=make_letter_tokenizer("A")))
    assert accelerated("a")["input_ids"] == accelerated.encode("a") == [27]


def test_copies_are_accelerated_and_independent(forbid_fallback):
    original, accelerated = make_small_pair()
    for clone in (
        pickle.loads(pickle.dumps(accelerated)),
        copy.deepcopy(accelerated),
        accelerate(accelerated),
    ):
        assert type(clone) is type(accelerated)
        clone.add_tokens(["b c"])
        assert (clone.encode("b c"), accelerated.encode("b c")) == ([28], [2, 3])
    assert copy.copy(accelerated).encode("b c") == [2, 3]
    accelerated.add_tokens(["b c"])
    assert type(original) is TokenizersBackend and original.encode("b c") == [2, 3]


def test_the_same_files_are_saved(tmp_path):
    original = AutoTokenizer.from_pretrained(get_model_source("bert-base-uncased"))
    accelerate(original).save_pretrained(tmp_path / "actual")
    original.save_pretrained(tmp_path / "expected")
    actual, expected = (
        {file.name: json.loads(file.read_bytes()) for file in (tmp_path / name).glob("*.json")}
        for name in ("actual", "expected")
    )
    assert actual == expected and "tokenizer.json" in actual


def test_row_over_model_max_length_triggers_a_warning(forbid_fallback):
    _, accelerated = make_small_pair()
    accelerated.model_max_length = 2
    accelerated(["a b", "c d"])
    assert not accelerated.deprecation_warnings
    for text in (["a", "a b c"], "a b c"):
        accelerated(text)
        assert accelerated.deprecation_warnings.popitem()


def test_patched_transformers_gives_accelerated_tokenizers(monkeypatch, forbid_fallback):
    monkeypatch.setattr(AutoTokenizer, "from_pretrained", vars(AutoTokenizer)["from_pretrained"])
    patch_transformers()
    patch_transformers(threads=1)
    accelerated = AutoTokenizer.from_pretrained(
        get_model_source("bert-base-uncased"), padding_side="left"
    )
    assert accelerated(["Hi", ""], padding=True)["input_ids"] == [[101, 7632, 102], [0, 101, 102]]
    assert accelerated._tracker.resources == {"threads": 1}


def test_transformers_is_imported_only_when_used():
    program = "import sys, tokenport.integrations.vllm"
    assert run_python("-c", f"{program}; print('transformers' in sys.modules)") == "False\n"
