"""Assistant masks and continued prompts, against `transformers` and the `renderers` package."""

import random

import pytest
from transformers import TokenizersBackend

from tests.support.chat_models import get_data_file
from tests.support.chat_requests import TOOLS, make_call, make_message, make_result
from tokenport import Tokenizer
from tokenport.chat import Chat

datasets, renderers = pytest.importorskip("datasets"), pytest.importorskip("renderers")

WORDS = ["The ferry", " leaves", "\n", "\n\n", "é🦀", " at 06:40", ".", "<b>", "assistant\n", " "]
MASKS = {"return_assistant_tokens_mask": True, "add_generation_prompt": False}


def generate_conversation(rng):
    def make_text(min_words=0):
        return "A" * min_words + "".join(rng.choices(WORDS, k=rng.randint(0, 6)))

    messages = [make_message("system", make_text(1))] * rng.randint(0, 1)
    for _ in range(rng.randint(1, 3)):
        messages.append(make_message("user", make_text(1)))
        for call_count in [*rng.choices([1, 2], k=rng.randint(0, 2)), 0]:
            answer = make_message("assistant", make_text(), reasoning_content=make_text())
            calls = [make_call(arguments={rng.choice("xy"): make_text()})] * call_count
            messages.append(answer | {"tool_calls": calls} if calls else answer)
            messages += [make_result(make_text()) for _ in calls]
    return messages


@pytest.fixture(scope="module")
def conversations():
    return [generate_conversation(random.Random(seed)) for seed in range(200)]


@pytest.fixture(scope="module")
def directory():
    return get_data_file("vision/qwen3.5/tokenizer.json").parent


@pytest.fixture(scope="module")
def tokenizer(directory):
    return Tokenizer.load(directory, device="cpu")


@pytest.fixture(scope="module")
def renderer(directory):
    from renderers.tokenizer import load_tokenizer

    config = renderers.Qwen35RendererConfig(enable_thinking=True)
    return renderers.create_renderer(load_tokenizer(str(directory)), config)


@pytest.mark.parametrize("options", [{}, {"truncation": True, "max_length": 64, "padding": True}])
def test_dataset_masks_equal_transformers_with_generation_blocks(options, tokenizer, conversations):
    template = get_data_file("vision/qwen3.8-flash-next/chat_template.jinja").read_text("utf-8")
    reference = TokenizersBackend(tokenizer_object=tokenizer.reference, pad_token="<|endoftext|>")
    expected = reference.apply_chat_template(
        conversations, chat_template=template, **MASKS | options
    )
    column = datasets.Dataset.from_dict({"messages": conversations})["messages"]
    actual = Chat(tokenizer.encoder, template).prepare(column, MASKS | options).encode().to_arrow()
    for name in ("input_ids", "assistant_masks"):
        assert actual[name].to_pylist() == expected[name]


def test_masks_equal_renderers_for_qwen(tokenizer, renderer, conversations):
    batch = tokenizer.encode_chat(conversations, tools=TOOLS, **MASKS).to_arrow().to_pylist()
    for messages, actual in zip(conversations, batch, strict=True):
        expected = renderer.render(messages, tools=TOOLS)
        assert actual["input_ids"] == expected.token_ids
        assert actual["assistant_masks"] == expected.sampled_mask


@pytest.mark.parametrize("end", ["<|im_end|>", "<|endoftext|>", ""])
def test_continued_tool_loop_equals_renderers_for_qwen(end, tokenizer, renderer):
    messages = [make_message("user", "Which ferry leaves first?")]
    prompt = renderer.render_ids(messages, tools=TOOLS, add_generation_prompt=True)
    for step in range(4):
        # Single letters are a split that no render gives.
        pieces = [*"Check", "\n</think>\n\n<tool_call>\n<function=timetable>\n</function>\n"]
        pieces.append(f"</tool_call>{end}")
        sampled = tokenizer.encode(pieces, add_special_tokens=False)["input_ids"].tolist()
        results = [make_result(f"06:4{index}") for index in range(1 + step % 2)]
        calls = [make_call(arguments={})] * len(results)
        messages += [make_message("assistant", "", reasoning_content="Check", tool_calls=calls)]
        messages += results
        expected = renderer.bridge_to_next_turn(prompt, sampled, results, tools=TOOLS).token_ids
        options = {"tools": TOOLS, "required_prefix_token_ids": prompt + sampled}
        prompt = tokenizer.encode_chat(messages, **options)["input_ids"].tolist()
        assert prompt == expected
