import base64
import codecs
import copy
import random
from functools import cache

import numpy as np
import pytest

from tests.support.data import MODELS, load_tricky_texts
from tests.support.decoders import IN_KERNEL, IN_REFERENCE, get_bytewise_ids, make_small_reference
from tests.support.loading import load_shared_model
from tokenport import InvalidRequestError, LimitError, Tokenizer, TokenportError

DECODERS = IN_KERNEL | IN_REFERENCE


@cache
def load_small_tokenizer(name):
    return Tokenizer.load(make_small_reference(DECODERS[name]), device="cpu")


def make_random_rows(tokenizer, rng, count):
    pools = sorted(tokenizer.reference.get_vocab().values()), get_bytewise_ids(tokenizer.reference)
    return [rng.choices(rng.choice(pools), k=rng.randrange(24)) for _ in range(count)]


def split_randomly(ids, rng):
    boundaries = sorted(rng.choices(range(len(ids) + 1), k=rng.randrange(len(ids) + 2)))
    return [
        ids[begin:end] for begin, end in zip([0, *boundaries], [*boundaries, len(ids)], strict=True)
    ]


def run_stream(stream, steps):
    return "".join(map(stream.step, steps)) + stream.flush()


def run_stateless_stream(tokenizer, steps, **options):
    text, states = "", None
    for ids in steps:
        (part,), states, _ = tokenizer.decode_step([ids], states, **options)
        text += part
    (part,), states, (stopped,) = tokenizer.decode_step([[]], states, flush=True, **options)
    assert states == [None]
    return text + part, stopped


@pytest.mark.parametrize("name", MODELS)
def test_steps_join_to_the_whole_text_on_every_model(name):
    (tokenizer, oracle), rng = load_shared_model(name), random.Random(0)
    rows = [
        row.tolist()
        for row in tokenizer.encode([t[:200] for t in load_tricky_texts()]).rows("input_ids")
    ]
    rows += [row[: rng.randrange(min(len(row), 200) + 1)] for row in rows]
    rows += [
        rng.choices(range(id_limit), k=12) for id_limit in (1100, tokenizer.info.vocab_size) * 100
    ]
    for row in rows:
        skip = rng.random() < 0.5
        full_text = oracle.reference.decode(row, skip)
        for steps in (row, split_randomly(row, rng)):
            assert run_stream(tokenizer.decode_stream(skip_special_tokens=skip), steps) == full_text


@pytest.mark.bounds
@pytest.mark.parametrize("name", DECODERS)
def test_steps_join_to_the_whole_text_with_every_decoder(name):
    tokenizer, rng = load_small_tokenizer(name), random.Random(0)
    for row in make_random_rows(tokenizer, rng, 300):
        skip = rng.random() < 0.5
        full_text = tokenizer.reference.decode(row, skip)
        assert run_stream(tokenizer.decode_stream(skip_special_tokens=skip), row) == full_text
        steps = split_randomly(row, rng)
        assert run_stateless_stream(tokenizer, steps, skip_special_tokens=skip) == (full_text, None)


@pytest.mark.parametrize("name", ["byte level", "llama", "wordpiece", "bpe"])
def test_stream_ends_before_the_stop_string_that_ends_first(name):
    tokenizer, rng = load_small_tokenizer(name), random.Random(0)
    for row in make_random_rows(tokenizer, rng, 400):
        full_text = tokenizer.reference.decode(row)
        if name == "llama" and "\ufffd" in full_text:
            continue
        starts = rng.choices(range(len(full_text) + 1), k=3)
        stop = [
            full_text[start : start + rng.randint(1, 6)] + rng.choice(["", "", "a"])
            for start in starts
        ]
        stop = [string for string in stop if string not in ("", ".")]  # "." is a special token.
        matches = [
            (full_text.find(s) + len(s), full_text.find(s), s) for s in stop if s in full_text
        ]
        _, start, string = min(matches, default=(0, len(full_text), None))
        stream = tokenizer.decode_stream(stop=stop)
        assert (run_stream(stream, row), stream.stopped) == (full_text[:start], string)
        assert run_stateless_stream(tokenizer, split_randomly(row, rng), stop=stop) == (
            full_text[:start],
            string,
        )


@pytest.mark.parametrize("name", ["byte level", "llama", "wordpiece", "bpe"])
def test_skipped_special_token_stops_the_stream(name):
    tokenizer, rng = load_small_tokenizer(name), random.Random(0)
    (stop_id,), stop = tokenizer.token_ids(["<s>"]), ["<s>", "a\0!"]
    for row in [*make_random_rows(tokenizer, rng, 200), [0] * 2000, [0] * 2000 + [stop_id, 0]]:
        end = [*row, stop_id].index(stop_id)
        expected = tokenizer.reference.decode(row[:end]), "<s>" if end < len(row) else None
        stream, batched = (tokenizer.decode_stream(stop=stop) for _ in range(2))
        assert (run_stream(stream, row), stream.stopped) == expected
        (text,) = tokenizer.step_streams([batched], np.array([row], np.int64))
        assert (text + batched.flush(), batched.stopped) == expected
        assert run_stateless_stream(tokenizer, split_randomly(row, rng), stop=stop) == expected


@pytest.mark.parametrize("name", ["byte level", "llama", "wordpiece", "bpe"])
def test_stop_options_match_a_search_of_the_decoded_text(name):
    tokenizer, rng, reason_types = load_small_tokenizer(name), random.Random(0), set()
    for row in make_random_rows(tokenizer, rng, 400):
        includes, skips = rng.random() < 0.5, rng.random() < 0.5
        stop_ids = rng.choices([0, *row], k=rng.randrange(3))
        end = next((index for index, value in enumerate(row) if value in stop_ids), len(row))
        text = tokenizer.reference.decode(row[: end + includes], skips)
        if name == "llama" and "\ufffd" in tokenizer.reference.decode(row, skips) + text:
            continue
        if name == "byte level" and end < len(row):
            skipped = tokenizer.special_token_ids.values() if skips else ()
            parts = tokenizer.token_bytes([n for n in row[: end + includes] if n not in skipped])
            data = b"".join(parts)
            incomplete = data[codecs.utf_8_decode(data, "replace", False)[1] :]
            text = text[:-1] if incomplete.decode(errors="replace") == "\ufffd" else text
        start = rng.randrange(len(text) + 1)
        stop = text[start : start + rng.randint(1, 6)] + rng.choice(["", "a"]) or "a"
        if any(token in stop for token in tokenizer.special_token_ids):
            continue
        expected = text, row[end] if end < len(row) else None
        if stop in text:
            expected = text.partition(stop)[0] + stop * includes, stop
        options = {"stop": stop, "stop_token_ids": stop_ids, "skip_special_tokens": skips}
        options["include_stop_str_in_output"] = includes
        stream, batched = (tokenizer.decode_stream(**options) for _ in range(2))
        assert (run_stream(stream, row), stream.stopped) == expected
        (text,) = tokenizer.step_streams([batched], [row])
        assert (text + batched.flush(), batched.stopped) == expected
        assert run_stateless_stream(tokenizer, split_randomly(row, rng), **options) == expected
        reason_types.add(type(stream.stopped))
    assert reason_types == {str, int, type(None)}


@pytest.mark.parametrize("includes", [False, True])
@pytest.mark.parametrize(
    ("name", "tokens"),
    [("byte level", ["è", "ªŀ", "è"]), ("llama", ["<0xE8>", "<0xaa>", "<0x9E>", "<0xE8>"])],
)
def test_incomplete_character_before_a_stop_id_is_dropped(name, tokens, includes):
    tokenizer = load_small_tokenizer(name)
    stop_id = (row := tokenizer.token_ids([*tokens, "<s>"]))[-1]
    options = {"stop_token_ids": [stop_id], "include_stop_str_in_output": includes}
    assert run_stream(tokenizer.decode_stream(**options), row) == "語"
    assert run_stateless_stream(tokenizer, [row], **options) == ("語", stop_id)


def test_included_stop_string_is_not_held_back():
    tokenizer = load_small_tokenizer("byte level")
    (token_id,) = tokenizer.token_ids(["a"])
    stream = tokenizer.decode_stream(stop="aaa", include_stop_str_in_output=True)
    assert ([stream.step(token_id) for _ in range(4)], stream.stopped) == ([*"aaa", ""], "aaa")


@pytest.mark.parametrize(("stop", "expected"), [((), "aa"), ("aaa", ""), ("aaaa", "aa")])
def test_emitted_text_is_not_repeated_if_the_options_change(stop, expected):
    tokenizer = load_small_tokenizer("byte level")
    ids = tokenizer.token_ids(["a"])
    first = tokenizer.decode_step([ids], stop="aaa", include_stop_str_in_output=True)
    assert first.texts == ["a"]
    assert tokenizer.decode_step([ids * 2], first.states, stop=stop, flush=True).texts == [expected]


@pytest.mark.parametrize("stop_ids", [{0}, (0, 0), np.array([0])])
def test_stop_token_ids_may_be_any_collection(stop_ids):
    step = load_small_tokenizer("byte level").decode_step([[0]], stop_token_ids=stop_ids)
    assert (step.texts, step.stopped) == ([""], [0])


@pytest.mark.parametrize("stop_ids", [1, "a", [-1], [True], [1.0], [[1]], [10**6], [1] * 257])
def test_invalid_stop_token_ids_are_rejected(stop_ids):
    with pytest.raises((InvalidRequestError, LimitError), match=r"^stop_token_ids: "):
        load_small_tokenizer("byte level").decode_stream(stop_token_ids=stop_ids)


@pytest.mark.parametrize("reason", [b"", b"a", b"-1", b"9" * 30])
def test_state_with_an_invalid_stop_token_id_is_rejected(reason):
    state = base64.b64encode(b"\1\2\1\0\3" + reason).decode()
    with pytest.raises(InvalidRequestError, match=r"^states\[0\]: "):
        load_small_tokenizer("byte level").decode_step([[]], [state])


@pytest.mark.parametrize("stop", ["<s>a", "a<s>", "<s><s>", "語<s>a<s>"])
def test_stop_string_may_contain_skipped_special_tokens(stop):
    tokenizer, rng = load_small_tokenizer("byte level"), random.Random(0)
    token_ids, stopped_count = tokenizer.token_ids(["<s>", "a", "è", "ªŀ"]), 0
    parts = [token_ids[:1], token_ids[1:2], token_ids[2:]]
    for _ in range(150):
        row = [token_id for part in rng.choices(parts, k=24) for token_id in part]
        text, matches, _ = tokenizer.reference.decode(row, False).partition(stop)
        expected = text.replace("<s>", ""), matches or None
        stream, batched = (tokenizer.decode_stream(stop=stop) for _ in range(2))
        assert (run_stream(stream, row), stream.stopped) == expected
        (text,) = tokenizer.step_streams([batched], [row])
        assert (text + batched.flush(), batched.stopped) == expected
        assert run_stateless_stream(tokenizer, split_randomly(row, rng), stop=stop) == expected
        stopped_count += bool(matches)
    assert 0 < stopped_count < 150


@pytest.mark.parametrize(
    ("name", "state", "ids", "text", "stopped"),
    [
        ("byte level", "AQACABPw6Kqe", [25], "語\ufffd\ufffd", None),
        ("wordpiece", "AQEBAANhIGE=", [18], "", "a a"),
        ("wordpiece without clean-up", "AQABAANh", [16], "", "a a"),
        ("gemma", "AQAEAAPonqo=", [16, 8], "螪a</w>do not", None),
        ("bpe", "AQAKAAICJAAAABEAAADoqp4=", [26, 17], "語Ł語", None),
    ],
)
def test_states_written_by_release_0_1_are_resumed(name, state, ids, text, stopped):
    step = load_small_tokenizer(name).decode_step([ids], [state], stop=["a a", "語a"], flush=True)
    assert step == ([text], [None], [stopped])


def test_buffered_special_token_leaves_no_text_if_stop_is_omitted_later():
    tokenizer = load_small_tokenizer("byte level")
    step = tokenizer.decode_step([tokenizer.token_ids(["a", "<s>"])], stop="a<s>b")
    assert step.texts == [""]
    assert tokenizer.decode_step([[]], step.states).texts == ["a"]


def test_stop_string_before_a_stop_token_takes_precedence():
    tokenizer = load_small_tokenizer("llama")
    stream = tokenizer.decode_stream(tokenizer.token_ids(["<s>"]), stop=["<s>", "A"])
    assert (stream.step(tokenizer.token_ids(["▁a", "<0x41>", "<s>"])), stream.stopped) == ("a", "A")


def test_only_unstable_text_is_buffered():
    tokenizer = load_small_tokenizer("byte level")
    stream = tokenizer.decode_stream(stop=" a!")
    ids = tokenizer.token_ids(["a", "è", "ªŀ", "Ġa", "a", "Ġ", "è"])
    assert list(map(stream.step, ids)) == ["a", "", "語", "", " aa", "", ""]
    assert (stream.flush(), stream.flush(), stream.stopped) == (" \ufffd", "", None)


def test_stop_string_in_byte_tokens_stops_at_once():
    tokenizer = load_small_tokenizer("llama")
    stream = tokenizer.decode_stream(stop=["A"])
    assert (stream.step(tokenizer.token_ids(["a", "<0x41>"])), stream.stopped) == ("a", "A")
    assert stream.step(0) == stream.flush() == ""


def test_stop_string_is_found_far_into_one_step():
    tokenizer = load_small_tokenizer("byte level")
    for length in (32_767, 32_768, 300_000):
        stream = tokenizer.decode_stream(stop=["a a"])
        assert stream.step([0] * length + tokenizer.token_ids(["Ġa"] * 3)) == "a" * (length - 1)


@pytest.mark.parametrize(
    ("name", "prompt", "rest", "text"),
    [
        ("byte level", ["a", "è"], ["ªŀ", "a"], "語a"),
        ("llama", ["a", "<0x41>", "<0xE8>", "<0xaa>"], ["<0x9E>", "▁a"], "語 a"),
        ("llama", ["a", "<0x41>"], ["▁a"], " a"),
        ("llama", ["<s>"], ["▁a"], "a"),
        ("wordpiece", ["a", "<s>"], ["a", "##a"], " aa"),
        ("bpe", ["a</w>"], ["a</w>"], " a"),
        ("two spaces stripped", ["a", "<0xE8>", "<0xaa>"], ["<0x9E>", "▁a"], "語 a"),
    ],
)
def test_stream_continues_its_prompt(name, prompt, rest, text):
    tokenizer = load_small_tokenizer(name)
    prompt, rest = tokenizer.token_ids(prompt), tokenizer.token_ids(rest)
    assert run_stream(tokenizer.decode_stream(prompt), rest) == text
    assert run_stream(tokenizer.decode_stream(np.array(prompt)), np.array(rest)) == text
    assert run_stateless_stream(tokenizer, rest, prompt_ids=[prompt]) == (text, None)


@pytest.mark.parametrize("name", ["llama", "two spaces stripped"])
def test_state_stays_small_in_a_long_run_of_byte_tokens(name):
    tokenizer, states, text = load_small_tokenizer(name), None, ""
    for token in tokenizer.token_ids(["<0xE8>", "<0xaa>", "<0x9E>"]) * 200:
        (part,), states, _ = tokenizer.decode_step([[token]], states)
        text += part
        assert len(states[0]) < 1500
    assert len(text) > 100
    assert text + tokenizer.decode_step([[]], states, flush=True).texts[0] == "語" * 200


@pytest.mark.bounds
@pytest.mark.parametrize("name", ["byte level", "llama", "ctc"])
def test_step_streams_equals_separate_steps(name):
    tokenizer, rng = load_small_tokenizer(name), random.Random(0)
    settings = [((), bool(n % 2), ["a a"] * (n % 3 == 0)) for n in range(40)]
    batched, separate = (
        [tokenizer.decode_stream(*setting) for setting in settings] for _ in range(2)
    )
    for convert in (
        list,
        np.array,
        lambda ids: np.array(ids)[:, None],
        lambda ids: [[i] for i in ids],
    ) * 8:
        ids = rng.choices(range(tokenizer.info.vocab_size), k=40)
        expected = [stream.step(token) for stream, token in zip(separate, ids, strict=True)]
        assert tokenizer.step_streams(batched, convert(ids)) == expected
    assert [(s.flush(), s.stopped) for s in batched] == [(s.flush(), s.stopped) for s in separate]


def test_copied_stream_is_independent():
    tokenizer = load_small_tokenizer("byte level")
    lead, rest = tokenizer.token_ids(["è", "ªŀ"])
    stream = tokenizer.decode_stream([lead])
    assert (copy.copy(stream).step(0), stream.step(rest)) == ("\ufffda", "語")


def test_failed_step_changes_no_stream():
    tokenizer = load_small_tokenizer("byte level")
    lead, rest = tokenizer.token_ids(["è", "ªŀ"])
    first, second = tokenizer.decode_stream([lead]), tokenizer.decode_stream()
    for streams, ids, message in [
        ([first, second], [rest, 999], r"ids\[1\]: 999 is not"),
        ([first, second], [rest, True], "must be integers"),
        ([first, second], [rest], "1 entries for 2 streams"),
        ([first, first], [rest, rest], "each once"),
        ([first, load_small_tokenizer("llama").decode_stream()], [rest, 0], "this tokenizer's"),
        ([first, None], [rest, 0], "this tokenizer's"),
    ]:
        with pytest.raises(InvalidRequestError, match=message):
            tokenizer.step_streams(streams, ids)
    with pytest.raises(InvalidRequestError, match="ids: -1 is not"):
        first.step([rest, -1])
    assert first.step(rest) == "語"


def test_the_search_for_stop_strings_is_limited():
    with pytest.raises(LimitError, match="times 256 stop strings"):
        load_small_tokenizer("byte level").decode_step(
            [[0] * 300_000], stop=list(map(str, range(256)))
        )


@pytest.mark.parametrize("stop", [[""], "", [1], 1, ["a" * 257], ["a"] * 257, ["\ud800"]])
def test_invalid_stop_strings_are_rejected(stop):
    with pytest.raises(TokenportError, match=r"^stop"):
        load_small_tokenizer("llama").decode_stream(stop=stop)


@pytest.mark.parametrize(
    "states", [[""], ["?"], ["語"], [1], [[]], ["A" * 5000], [], "a", [None] * 2]
)
def test_malformed_states_are_rejected(states):
    with pytest.raises(InvalidRequestError, match=r"^states"):
        load_small_tokenizer("llama").decode_step([[0]], states)


@pytest.mark.bounds
@pytest.mark.parametrize("name", ["byte level", "llama", "two spaces stripped"])
def test_corrupted_state_is_rejected_or_gives_bounded_output(name):
    tokenizer, rng, accepted_count = load_small_tokenizer(name), random.Random(0), 0
    for row in make_random_rows(tokenizer, rng, 1000):
        packed = bytearray(base64.b64decode(tokenizer.decode_step([row], stop="aa").states[0]))
        packed[rng.randrange(len(packed))] = rng.randrange(256)
        try:
            step = tokenizer.decode_step([row], [base64.b64encode(packed).decode()], stop="aa")
        except InvalidRequestError as error:
            assert error.field == "states[0]"
        else:
            accepted_count += 1
            assert len(step.texts[0].encode()) < 4000 and len(step.states[0]) < 1500
    assert 0 < accepted_count < 1000
