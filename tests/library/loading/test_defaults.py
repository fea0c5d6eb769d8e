"""With default options, results equal those of `AutoTokenizer`."""

import json

import pytest
import tokenizers
from transformers import AutoTokenizer, ByT5Tokenizer

from tests.support.auto_tokenizer import assert_same_results, assert_same_settings, get_rows
from tests.support.data import get_model_source, load_tricky_texts
from tests.support.loading import load_shared_model
from tests.support.model_directories import (
    make_added_token,
    make_byte_level_tokenizer,
    make_llama_tokenizer,
    make_unigram_tokenizer,
    write_model,
)
from tokenport import EncodeOptions, InvalidRequestError, LoadError, Resources, Tokenizer
from tokenport.loading.model import load_model
from tokenport.reference.tokenizer import Reference

GPT2, LLAMA = {"model_type": "gpt2"}, {"tokenizer_class": "LlamaTokenizerFast"}
TEXTS = ["a b", "a<tool_call> b<|endoftext|>a", " a <s>ab </s>", "a <eot> [PAD]<x>b", ""]


def load_tokenizer(source, **options):
    return Tokenizer(load_model(source, **options), Resources(device="cpu", memo_bytes=0))


@pytest.mark.parametrize("model", ["bert-base-uncased", "all-mpnet-base-v2", "gpt2"])
def test_hub_model_equals_auto_tokenizer(model):
    assert_same_results(
        load_shared_model(model)[0], AutoTokenizer.from_pretrained(get_model_source(model))
    )


@pytest.mark.parametrize(
    ("model", "length"),
    [
        ("all-MiniLM-L6-v2", 256),
        ("all-mpnet-base-v2", 384),
        ("paraphrase-multilingual-MiniLM-L12-v2", 128),
        ("whisper-tiny", 448),
    ],
)
def test_max_length_is_the_trained_length(model, length):
    assert load_model(get_model_source(model)).info.max_length == length


def test_type_ids_are_returned_by_default_only_for_pairs():
    tokenizer = load_shared_model("bert-base-uncased")[0]
    assert tokenizer.encode("a", "b")["token_type_ids"].tolist() == [0, 0, 0, 1, 1]
    assert "token_type_ids" not in tokenizer.encode("a")
    assert "token_type_ids" not in tokenizer.encode("a", "b", return_token_type_ids=False)


def enable_left_padding(tokenizer):
    tokenizer.enable_padding(direction="left", pad_id=2, pad_token="</s>")
    tokenizer.enable_truncation(100, direction="left")
    return tokenizer


def add_tokens(tokenizer, *tokens):
    tokenizer.add_tokens(list(tokens))
    return tokenizer


def make_roberta_tokenizer():
    tokenizer = make_byte_level_tokenizer("<s>", "</s>", "<unk>", "<pad>", "<mask>")
    template = tokenizers.processors.RobertaProcessing(("</s>", 259), ("<s>", 258), True, False)
    tokenizer.post_processor = template
    return tokenizer


def make_added_tokens_config(**tokens):
    return {"added_tokens_decoder": {key[1:]: token for key, token in tokens.items()}}


END_TOKEN = make_added_token("<|endoftext|>", special=True)
DIRECTORY_CASES = {
    "class defaults": (make_byte_level_tokenizer, {}, {"config": GPT2}),
    "a default removed": (make_byte_level_tokenizer, {"bos_token": None}, {"config": GPT2}),
    "a token only in the config": (
        make_byte_level_tokenizer,
        make_added_tokens_config(_258=make_added_token("<tool_call>")),
        {},
    ),
    "and with a class": (
        make_byte_level_tokenizer,
        make_added_tokens_config(_257=END_TOKEN, _258=make_added_token("<x>")),
        {"config": GPT2},
    ),
    "a token only in added_tokens.json": (
        make_byte_level_tokenizer,
        {},
        {"added_tokens": {"<tool_call>": 258}},
    ),
    "an id in use": (
        make_byte_level_tokenizer,
        make_added_tokens_config(_5=make_added_token("<tool_call>")),
        {},
    ),
    "a stale name": (
        lambda: add_tokens(make_byte_level_tokenizer(), "<x>"),
        make_added_tokens_config(_258=make_added_token("<eot>")),
        {},
    ),
    "a stale file": (
        lambda: add_tokens(make_byte_level_tokenizer(), "<x>"),
        {},
        {"added_tokens": {"<eot>": 258}},
    ),
    "a renamed token": (
        lambda: add_tokens(make_byte_level_tokenizer(), "<x>"),
        make_added_tokens_config(_257=END_TOKEN, _258=make_added_token("<tool_call>")),
        {"config": GPT2},
    ),
    "other flags": (
        lambda: add_tokens(make_byte_level_tokenizer(), "<x>"),
        make_added_tokens_config(_258=make_added_token("<x>", True)),
        {},
    ),
    "a token that strips": (
        make_byte_level_tokenizer,
        make_added_tokens_config(_258=make_added_token("<eot>", lstrip=True)),
        {},
    ),
    "a custom token name": (
        make_byte_level_tokenizer,
        {"eot_token": "<eot>", "add_bos_token": False},
        {},
    ),
    "an object of names": (
        make_byte_level_tokenizer,
        {"extra_special_tokens": {"image_token": "<x>"}},
        {},
    ),
    "a list of tokens": (
        make_byte_level_tokenizer,
        {"additional_special_tokens": ["<x>", "<eot>"]},
        {},
    ),
    "the legacy map": (
        make_byte_level_tokenizer,
        {"pad_token": "a", "eos_token": "<|endoftext|>"},
        {"special_tokens_map": {"pad_token": make_added_token("[PAD]", lstrip=True)}},
    ),
    "the legacy map, outdated": (
        make_byte_level_tokenizer,
        make_added_tokens_config(_257=END_TOKEN),
        {"special_tokens_map": {"pad_token": "[PAD]"}, "added_tokens": {"<x>": 258}},
    ),
    "split special tokens": (
        make_byte_level_tokenizer,
        {"split_special_tokens": True},
        {"config": GPT2},
    ),
    "type ids": (
        make_byte_level_tokenizer,
        {"model_input_names": ["input_ids", "token_type_ids"]},
        {},
    ),
    "max_len": (make_byte_level_tokenizer, {"max_len": 3}, {}),
    "Llama's class": (make_llama_tokenizer, LLAMA, {}),
    "Llama's class overridden": (make_llama_tokenizer, LLAMA | {"padding_side": "right"}, {}),
    "Llama's class ignored": (make_llama_tokenizer, LLAMA, {"config": {"model_type": "phi3"}}),
    "Llama's class on bytes": (make_byte_level_tokenizer, LLAMA, {}),
    "sides in the file": (lambda: enable_left_padding(make_llama_tokenizer()), {}, {}),
    "sides in both": (
        lambda: enable_left_padding(make_llama_tokenizer()),
        {"truncation_side": "right"},
        {},
    ),
    "a prefix space": (make_byte_level_tokenizer, {"add_prefix_space": True}, {"config": GPT2}),
    "a prefix space, and no class": (make_byte_level_tokenizer, {"add_prefix_space": True}, {}),
    "RoBERTa's prefix space": (
        make_roberta_tokenizer,
        {"add_prefix_space": True, "tokenizer_class": "RobertaTokenizer"},
        {},
    ),
    "Llama's prefix space": (
        lambda: make_llama_tokenizer(prefix=False),
        LLAMA | {"add_prefix_space": True},
        {},
    ),
    "Llama without": (make_llama_tokenizer, LLAMA | {"add_prefix_space": False}, {}),
    "Llama 2 without": (
        lambda: make_llama_tokenizer(legacy=True),
        LLAMA | {"add_prefix_space": False},
        {},
    ),
    "XLM-R without": (
        make_unigram_tokenizer,
        {"add_prefix_space": False, "tokenizer_class": "XLMRobertaTokenizer"},
        {},
    ),
}


@pytest.mark.parametrize("case", DIRECTORY_CASES)
def test_model_directory_equals_auto_tokenizer(case, tmp_path):
    make_tokenizer, settings, files = DIRECTORY_CASES[case]
    settings = (
        settings if "config" in files else {"tokenizer_class": "TokenizersBackend"} | settings
    )
    write_model(tmp_path, make_tokenizer(), tokenizer_config=settings, **files)
    model, original = load_model(tmp_path), AutoTokenizer.from_pretrained(tmp_path)
    assert_same_settings(model.info, original)
    assert (model.info.max_length or int(1e30)) == original.model_max_length
    # Other tests compare kernels with the reference, so these pipelines are not compiled.
    loaded, expected = model.reference.tokenizer, original(TEXTS, return_offsets_mapping=True)
    loaded.encode_special_tokens = model.info.split_special_tokens
    assert [row.ids for row in loaded.encode_batch(TEXTS)] == expected["input_ids"]
    assert [row.offsets for row in loaded.encode_batch(TEXTS)] == expected["offset_mapping"]
    for skip in (True, False):
        texts = original.decode(expected["input_ids"], skip_special_tokens=skip)
        assert loaded.decode_batch(expected["input_ids"], skip) == texts


def test_option_overrides_configured_split_special_tokens(tmp_path):
    tokenizer = load_tokenizer(
        write_model(
            tmp_path, make_llama_tokenizer(), tokenizer_config={"split_special_tokens": True}
        )
    )
    assert get_rows(tokenizer.encode("<s>")) == [[3]]
    assert get_rows(tokenizer.encode("<s>", split_special_tokens=False)) == [[1]]


@pytest.mark.parametrize("make_tokenizer", [make_byte_level_tokenizer, make_unigram_tokenizer])
def test_added_tokens_keep_configured_ids_across_gaps(make_tokenizer, tmp_path):
    original = add_tokens(make_tokenizer(), "<old>")
    settings = make_added_tokens_config(
        _300=make_added_token("<x>"), _305=make_added_token("<eot>", special=True)
    )
    tokenizer = load_tokenizer(write_model(tmp_path, original, tokenizer_config=settings))
    old = original.token_to_id("<old>")
    assert tokenizer.fallback_reason is None
    assert get_rows(tokenizer.encode(["<eot><old><x>"], add_special_tokens=False)) == [
        [305, old, 300]
    ]
    assert tokenizer.decode([[300, 305]]) == ["<x>"]
    assert tokenizer.info.id_limit == 306
    assert get_rows(tokenizer.encode(load_tricky_texts())) == [
        original.encode(text).ids for text in load_tricky_texts()
    ]


def test_second_load_parses_no_pipeline(tmp_path, monkeypatch):
    settings = make_added_tokens_config(_258=make_added_token("<x>")) | {"add_prefix_space": True}
    write_model(tmp_path, make_byte_level_tokenizer(), tokenizer_config=settings, config=GPT2)
    first, parse = load_model(tmp_path), json.loads

    def parse_config_only(content, **options):
        assert "merges" not in str(content)
        return parse(content, **options)

    monkeypatch.setattr(json, "loads", parse_config_only)
    monkeypatch.setattr(Reference, "_parse_content", None)
    assert load_model(tmp_path).info == first.info
    write_model(
        tmp_path,
        make_byte_level_tokenizer(),
        tokenizer_config=make_added_tokens_config(_258=make_added_token("<y>")),
    )
    monkeypatch.undo()
    assert load_model(tmp_path).reference.get_tokens([258]) == ["<y>"]


def make_context_config(length, **fields):
    return {"max_position_embeddings": length, **fields}


YARN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 1000}
LINEAR = {"rope_type": "linear", "factor": 2}
LONG = {"rope_scaling": {"type": "longrope"}, "original_max_position_embeddings": 4096}


@pytest.mark.parametrize(
    ("configured", "config", "length"),
    [
        (1e30, make_context_config(4096), 4096),
        (2048, make_context_config(4096), 2048),
        (131072, make_context_config(32768), 32768),
        (None, {"n_positions": 1024, "seq_length": 2048}, 1024),
        (None, make_context_config(8192, model_max_length=131072), 131072),
        (None, make_context_config(-1), None),
        (None, make_context_config("4096"), 4096),
        (None, make_context_config(514, model_type="xlm-roberta"), 512),
        (None, make_context_config(2000, rope_scaling=YARN), 4000),
        (None, make_context_config(2000, rope_scaling=LINEAR), 4000),
        (None, make_context_config(2000, rope_parameters={"full": LINEAR, "sliding": {}}), 4000),
        (None, make_context_config(2000, rope_scaling={"rope_type": "llama3", "factor": 8}), 2000),
        (None, make_context_config(131072, **LONG), 4096),
        (None, {"text_config": {"model_type": "gemma3_text", "rope_scaling": LINEAR}}, 131072),
        (None, {"thinker_config": {"text_config": make_context_config(300)}}, 300),
    ],
)
def test_max_length_is_the_minimum_of_config_and_context(configured, config, length, tmp_path):
    write_model(
        tmp_path,
        make_llama_tokenizer(),
        tokenizer_config={"model_max_length": configured},
        config=config,
    )
    assert load_model(tmp_path).info.max_length == length


def test_sentence_config_and_option_override_max_length(tmp_path):
    write_model(
        tmp_path,
        make_llama_tokenizer(),
        config=make_context_config(8),
        sentence_bert_config={"max_seq_length": 16},
    )
    assert load_model(tmp_path).info.max_length == 16
    assert load_model(tmp_path, max_length=32).info.max_length == 32
    for length in (0, "32", True):
        with pytest.raises(InvalidRequestError, match=r"^max_length"):
            load_model(tmp_path, max_length=length)


@pytest.mark.parametrize(
    ("config", "model_vocab_size", "limit"),
    [({}, 0, 7), ({"vocab_size": 4}, 4, 7), ({"text_config": {"vocab_size": 64}}, 64, 64)],
)
def test_model_vocab_size_extends_id_limit(config, model_vocab_size, limit, tmp_path):
    info = load_model(write_model(tmp_path, make_llama_tokenizer(), config=config)).info
    assert (info.vocab_size, info.model_vocab_size, info.id_limit) == (7, model_vocab_size, limit)


@pytest.mark.parametrize(
    ("configured", "processors", "expected"),
    [
        (None, "b", {"default": "b"}),
        ("a", "b", {"default": "a"}),
        ({"default": "a", "tool_use": "t"}, None, {"default": "a", "tool_use": "t"}),
        (None, [{"name": "rag", "template": "r"}], {"rag": "r"}),
    ],
)
def test_chat_template_sources_have_a_precedence(configured, processors, expected, tmp_path):
    files = {"tokenizer_config": configured, "chat_template": processors}
    write_model(
        tmp_path,
        make_llama_tokenizer(),
        **{name: {"chat_template": t} for name, t in files.items()},
    )
    assert load_model(tmp_path).info.chat_templates == expected
    (tmp_path / "chat_template.jinja").write_text("j")
    assert load_model(tmp_path).info.chat_templates == {"default": "j"}


def test_mistral_file_is_retained_only_with_mistral_weights(tmp_path):
    assert (
        load_model(write_model(tmp_path, make_llama_tokenizer(), tekken={})).info.mistral_file
        is None
    )
    (tmp_path / "consolidated.safetensors").touch()
    assert load_model(tmp_path).info.mistral_file == ("tekken.json", b"{}")


def test_none_selects_the_default_of_each_option(tmp_path):
    directory = write_model(tmp_path, make_llama_tokenizer())
    tokenizer = Tokenizer.load(
        directory, **dict.fromkeys(Resources.model_fields) | {"device": "cpu"}
    )
    assert tokenizer.resources == Resources(device="cpu")
    batch = tokenizer.encode(TEXTS, **dict.fromkeys(EncodeOptions.model_fields))
    assert get_rows(batch) == get_rows(tokenizer.encode(TEXTS))
    assert batch.keys() == tokenizer.encode(TEXTS).keys()
    with pytest.raises(InvalidRequestError, match="unknown field"):
        tokenizer.encode(TEXTS, paddding=None)


def test_as_transformers_uses_the_pipeline_of_auto_tokenizer(tmp_path):
    write_model(
        tmp_path,
        make_llama_tokenizer(legacy=True),
        tokenizer_config=LLAMA,
        config=make_context_config(99),
    )
    loaded, original = (
        load_tokenizer(tmp_path, as_transformers=True),
        AutoTokenizer.from_pretrained(tmp_path),
    )
    assert get_rows(load_tokenizer(tmp_path).encode(TEXTS)) != original(TEXTS)["input_ids"]
    assert_same_results(loaded, original, TEXTS[:-1])
    assert loaded.info.max_length == 99
    make_llama_tokenizer().save(str(tmp_path / "other.json"))
    with pytest.raises(LoadError, match="not a single file"):
        load_model(tmp_path / "other.json", as_transformers=True)


def test_transformers_tokenizer_is_copied_in_its_current_state(tmp_path):
    write_model(tmp_path, make_byte_level_tokenizer(), config=GPT2)
    original = AutoTokenizer.from_pretrained(tmp_path, padding_side="left", model_max_length=9)
    original.add_special_tokens({"pad_token": "[PAD]"})
    original.bos_token = None
    loaded = load_tokenizer(original)
    assert_same_results(loaded, original, TEXTS[:-1])
    assert loaded.info.max_length == 9
    original(TEXTS, padding=True, truncation=True)
    assert load_model(original).info == loaded.info


def test_reference_tokenizer_is_copied_with_its_settings():
    original = make_llama_tokenizer()
    original.encode_special_tokens = True
    assert get_rows(load_tokenizer(original).encode(TEXTS)) == [
        row.ids for row in original.encode_batch(TEXTS)
    ]
    assert load_model(enable_left_padding(original)).info.padding_side == "left"


def test_object_without_a_serializable_pipeline_is_rejected():
    custom = make_llama_tokenizer()
    custom.normalizer = tokenizers.normalizers.Normalizer.custom(object())
    for source, message in ((None, "not a path"), (ByT5Tokenizer(), "ByT5"), (custom, "be saved")):
        with pytest.raises(LoadError, match=message):
            load_model(source)
