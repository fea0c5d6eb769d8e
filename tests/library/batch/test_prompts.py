"""Embedding prompts, against the reference's encoding of the prompt and the text together."""

import pytest
import tokenizers

from tests.support.loading import load_shared_model
from tests.support.model_directories import make_byte_level_tokenizer, write_model
from tests.support.prompts import assert_prompts_exact, write_prompted_model
from tokenport import InvalidRequestError, LoadError, Tokenizer, encode_files, supervisor


@pytest.fixture
def prompted(tmp_path):
    return Tokenizer.load(write_prompted_model(tmp_path / "model"), device="cpu")


@pytest.fixture
def bert():
    return load_shared_model("bert-base-uncased")[0]


@pytest.mark.parametrize("model", ["bert-base-uncased", "roberta-base", "t5-small"])
def test_rows_match_the_reference(model):
    tokenizer = load_shared_model(model)[0]
    assert_prompts_exact(tokenizer, tokenizer.encode)


def test_rows_match_on_the_reference_engine(tmp_path):
    reference = make_byte_level_tokenizer()
    steps = [tokenizers.pre_tokenizers.UnicodeScripts(), reference.pre_tokenizer]
    reference.pre_tokenizer = tokenizers.pre_tokenizers.Sequence(steps)
    tokenizer = Tokenizer.load(write_model(tmp_path, reference), device="cpu")
    assert tokenizer.fallback_reason
    assert_prompts_exact(tokenizer, tokenizer.encode)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, "q: a"),
        ({"prompt": None, "prompt_name": None}, "q: a"),
        ({"prompt_name": "passage"}, "passage: a"),
        ({"prompt_name": "document"}, "a"),
        ({"prompt": "x"}, "xa"),
        ({"prompt": ""}, "a"),
    ],
)
def test_default_prompt_applies_unless_another_is_given(prompted, options, expected):
    ids = prompted.reference.encode(expected).ids
    assert prompted.encode("a", **options)["input_ids"].tolist() == ids
    assert prompted.count("a", **options).counts.tolist() == [len(ids)]
    assert prompted.chunk("a", max_length=30, **options) == [[("a", 0, 1, len(ids))]]


def test_chat_never_has_a_prompt(prompted):
    messages = [{"role": "user", "content": "a"}]
    assert prompted.decode(prompted.encode_chat(messages)) == ["a"]
    assert prompted.count_chat(messages, truncation="messages", max_length=1).counts == [1]
    for name in ("prompt", "prompt_name"):
        with pytest.raises(InvalidRequestError, match=f"{name}: applies to texts"):
            prompted.encode_chat(messages, **{name: "query"})


def test_presplit_words_have_no_prompt(prompted):
    assert prompted.decode(prompted.encode([["a", "b"]], is_split_into_words=True)) == ["ab"]
    for options in ({"prompt": "q"}, {"prompt_name": "query"}):
        with pytest.raises(InvalidRequestError, match="is_split_into_words exclude each other"):
            prompted.encode([["a"]], is_split_into_words=True, **options)


@pytest.mark.bounds
def test_windows_over_pairs_start_with_the_prompt(bert):
    def get_windows(*inputs, **options):
        options |= {"add_special_tokens": False, "return_overflowing_tokens": True}
        return bert.decode(bert.encode(*inputs, prompt="q ", max_length=4, **options))

    assert get_windows("a b c", "x", truncation="only_first") == ["q a b x", "q c x"]
    options = {"truncation": "only_second"}
    assert get_windows("a", ["x y z", "w"], **options) == ["q a x y", "q a z", "q a w"]
    options |= {"max_first_length": 2, "truncation_side": "left"}
    assert get_windows("a b c", "x y z", **options) == ["q c y z", "q c x"]
    with pytest.raises(InvalidRequestError, match=r"max_length: 4 .* the prompt's 1 tokens"):
        get_windows("a b", "x y z", truncation="only_first")


def test_errors_name_the_cause(prompted, bert):
    windows = {"prompt": "a b c ", "return_overflowing_tokens": True, "max_length": 6, "stride": 1}
    for tokenizer, options, message in (
        (prompted, {"prompt_name": "x"}, r"prompt_name: .* prompts \(query, passage, document\)"),
        (bert, {"prompt_name": "query"}, "it has none"),
        (prompted, {"prompt_name": "query", "prompt": "a"}, "exclude each other"),
        (bert, {"prompt": "\ud800"}, "prompt: "),
        (bert, {"prompt": ["a"]}, "prompt: "),
        (bert, {"prompt": "a" * 16_385}, "prompt: .* 16384"),
        (bert, windows, r"max_length: 6 .* the prompt's 3 tokens plus stride \(1\)"),
    ):
        with pytest.raises(InvalidRequestError, match=message):
            tokenizer.encode("d e f", **options)
    with pytest.raises(InvalidRequestError, match=r"max_length: 6 .* the prompt's 3 tokens"):
        bert.chunk("d e f", prompt="a b c ", max_length=6, stride=1)


@pytest.mark.parametrize(
    "config",
    [
        {"prompts": ["a"]},
        {"prompts": {"a": 1}},
        {"prompts": {"a": "\ud800"}},
        {"prompts": {"a": "b"}, "default_prompt_name": "c"},
        {"prompts": {"a": "b"}, "default_prompt_name": ["a"]},
    ],
)
def test_invalid_config_is_a_load_error(tmp_path, config):
    write_model(tmp_path, make_byte_level_tokenizer(), config_sentence_transformers=config)
    with pytest.raises(LoadError, match=r"config_sentence_transformers\.json"):
        Tokenizer.load(tmp_path, device="cpu")


def test_prompt_is_estimated_by_prepare_and_allocated_by_encode(bert):
    reservations = []
    token = supervisor.set(reservations.append)
    try:
        call = bert.prepare([""] * 100, None, {"prompt": "a " * 5000})
        assert not sum(reservations)
        assert min(call.size, call.most_tokens) >= 1_000_000
        assert call.count().counts.tolist() == [5002] * 100
        assert sum(reservations) >= 1_000_000
    finally:
        supervisor.reset(token)


def test_file_job_applies_the_prompt_and_cannot_resume_with_another(prompted, tmp_path):
    parquet = pytest.importorskip("pyarrow.parquet")
    (source := tmp_path / "in.jsonl").write_text('{"text": "a"}\n')
    encode_files(prompted, [source], tmp_path / "out")
    assert prompted.decode(parquet.read_table(tmp_path / "out")["input_ids"].to_pylist()) == [
        "q: a"
    ]
    assert encode_files(prompted, [source], tmp_path / "out", prompt="q: ").reused_parts == 1
    with pytest.raises(InvalidRequestError, match="prompt"):
        encode_files(prompted, [source], tmp_path / "out", prompt="")
