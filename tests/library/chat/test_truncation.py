"""`truncation="messages"` against a search over every number of dropped turns."""

import random

import pytest

from tests.support.chat_requests import (
    ANSWER,
    CALL_MESSAGE,
    QUESTION,
    SYSTEM,
    TOOLS,
    make_call,
    make_message,
    make_part,
    make_result,
)
from tokenport import InvalidRequestError
from tokenport.chat import Chat
from tokenport.chat.truncation import find_turn_starts

WORDS = ["the ferry", " leaves", "\n", "é🦀", "<|im_end|>", "[INST]", " at 06:40", "."]


def generate_turns(rng):
    def make_text():
        return "A" + "".join(rng.choices(WORDS, k=rng.randint(1, 12)))

    for _ in range(6):
        question = make_message(
            "user", make_text() if rng.random() < 0.7 else [make_part(make_text())]
        )
        calls = [CALL_MESSAGE, make_result(make_text())] * rng.randint(0, 2)
        yield [question, *calls, make_message("assistant", make_text())]
    yield [QUESTION]


@pytest.mark.parametrize(
    "model", ["qwen3", "llama-3.1", "mistral-nemo", "deepseek-r1", "gpt-oss", "mistral-v7"]
)
def test_minimum_number_of_turns_is_dropped_within_three_renders(model, chat_model, monkeypatch):
    tokenizer, turns = chat_model(model), list(generate_turns(random.Random(0)))
    suffixes = [[SYSTEM, *(m for turn in turns[n:] for m in turn)] for n in range(len(turns))]
    rows = [row.tolist() for row in tokenizer.encode_chat(suffixes, tools=TOOLS).rows()]
    renders, render = [], Chat._render
    monkeypatch.setattr(Chat, "_render", lambda *a, **k: renders.append(1) or render(*a, **k))
    for max_length in [len(row) + extra for row in rows for extra in (-1, 0, 9)]:
        options = {"tools": TOOLS, "truncation": "messages", "max_length": max_length}
        renders.clear()
        if max_length < len(rows[-1]):
            with pytest.raises(InvalidRequestError, match=f"{len(rows[-1])} tokens"):
                tokenizer.encode_chat(suffixes[0], **options)
        else:
            batch = tokenizer.encode_chat(suffixes[0], **options)
            best = next(n for n, row in enumerate(rows) if len(row) <= max_length)
            assert batch["input_ids"].tolist() == rows[best]
            assert batch["dropped_messages"].tolist() == [len(suffixes[0]) - len(suffixes[best])]
        assert len(renders) <= 3


@pytest.mark.parametrize("role", ["developer", "system"])
@pytest.mark.parametrize("model", ["qwen3", "llama-3.1", "gpt-oss", "gpt-oss-template"])
def test_system_and_developer_messages_are_never_dropped(model, role, chat_model):
    tokenizer, instruction = chat_model(model), make_message(role, "Answer in Danish. " * 20)
    messages = [SYSTEM, QUESTION, ANSWER, instruction, QUESTION, ANSWER, instruction, QUESTION]
    truncated = {
        0: messages,
        2: [SYSTEM, instruction, QUESTION, ANSWER, instruction, QUESTION],
        4: [SYSTEM, instruction, instruction, QUESTION],
    }
    for dropped_count, retained in truncated.items():
        expected = tokenizer.encode_chat(retained)["input_ids"].tolist()
        batch = tokenizer.encode_chat(messages, truncation="messages", max_length=len(expected))
        assert batch["input_ids"].tolist() == expected
        assert batch["dropped_messages"].tolist() == [dropped_count]
        assert tokenizer.decode([expected])[0].count("Danish") == 40
    with pytest.raises(InvalidRequestError, match=f"{len(expected)} tokens"):
        tokenizer.encode_chat(messages, truncation="messages", max_length=len(expected) - 1)


@pytest.mark.parametrize("model", ["qwen3", "gpt-oss", "mistral-tekken"])
def test_oldest_tool_calls_of_the_last_turn_are_dropped_with_their_results(model, chat_model):
    tokenizer, messages = chat_model(model), [SYSTEM, QUESTION, ANSWER, QUESTION]
    candidates = []
    for step in range(5):
        candidates.append([1, 2, *range(4, len(messages))])
        ids = [f"call{step:04d}{index}" for index in range(1 + step % 2)]
        messages += [CALL_MESSAGE | {"tool_calls": list(map(make_call, ids))}]
        messages += [make_result(f"Result {step}", call_id) for call_id in ids]
    options = {"truncation": "messages", "drop_tool_calls": True}
    for dropped in candidates:
        retained = [message for index, message in enumerate(messages) if index not in dropped]
        expected = tokenizer.encode_chat(retained)["input_ids"].tolist()
        batch = tokenizer.encode_chat(messages, max_length=len(expected), **options)
        assert batch.to_arrow().select(["input_ids", "dropped_message_indices"]).to_pylist() == [
            {"input_ids": expected, "dropped_message_indices": dropped}
        ]
        counts = tokenizer.count_chat(messages, max_length=len(expected) + 1, **options)
        assert counts.dropped_message_indices == [dropped]
    with pytest.raises(InvalidRequestError, match=f"newest call alone have {len(expected)} tokens"):
        tokenizer.encode_chat(messages, max_length=len(expected) - 1, **options)
    with pytest.raises(InvalidRequestError, match="the last turn alone"):
        tokenizer.encode_chat(messages, max_length=len(expected), truncation="messages")
    with pytest.raises(InvalidRequestError, match='requires truncation="messages"'):
        tokenizer.encode_chat(messages, drop_tool_calls=True)


def test_turn_never_starts_between_a_call_and_its_result():
    assert find_turn_starts(
        [SYSTEM, SYSTEM, ANSWER, QUESTION, CALL_MESSAGE, QUESTION, make_result(), QUESTION]
    ) == [2, 3, 7]
    assert find_turn_starts([SYSTEM]) == [1]


def test_max_length_applies_per_conversation_and_includes_added_tokens(chat_model):
    tokenizer, chats = chat_model("llama-3.1"), [[QUESTION, ANSWER, QUESTION], [QUESTION]]
    longest, shortest = tokenizer.count_chat(chats).counts.tolist()
    options = {"truncation": "messages", "max_length": longest, "add_special_tokens": True}
    counted = tokenizer.count_chat(chats, **options)
    assert counted.counts.tolist() == [shortest + 1] * 2
    assert counted.dropped_messages.tolist() == [2, 0]
    padded = tokenizer.encode_chat(chats, **options, padding="max_length")
    assert padded["input_ids"].shape == (2, longest)
