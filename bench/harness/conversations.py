"""A corpus of rendered conversations: the other corpora's text, in each model's chat markup."""

import itertools
import json
import random
from collections.abc import Callable, Iterator

NAME = "conversations"
_CORPUS_BYTES = 6_000_000
_CHATML = "", "<|im_start|>{role}\n{text}<|im_end|>\n"
# A conversation's prefix, and one turn. Models without a chat format use their separator token.
_MARKUP = {
    "llama3": (
        "<|begin_of_text|>",
        "<|start_header_id|>{role}<|end_header_id|>\n\n{text}<|eot_id|>",
    ),
    "qwen2": _CHATML,
    "gpt-oss": ("", "<|start|>{role}<|channel|>final<|message|>{text}<|end|>"),
    "gemma-4": ("<bos>", "<|turn>{role}\n{text}<turn|>\n"),
    "mistral-v3": ("<s>", "[INST] {role}: {text}[/INST]</s>"),
    "gpt2": ("", "{role}: {text}<|endoftext|>"),
    "bert-base-uncased": ("[CLS]", "{role}: {text} [SEP] "),
    "xlm-roberta-base": ("<s>", "{role}: {text}</s>"),
}


def render_conversations(model: str, load_corpus: Callable[[str], list[str]]) -> list[str]:
    """Up to eight exchanges each. No text is repeated, and a turn is at most 2,000 characters."""
    prefix, turn = _MARKUP.get(model, _CHATML)
    exchanges, rng = _generate_exchanges(load_corpus), random.Random(0)
    conversations, byte_count = [], 0
    while byte_count < _CORPUS_BYTES and (
        selected := list(itertools.islice(exchanges, rng.randint(1, 8)))
    ):
        turns = (
            turn.format(role=role, text=text) for exchange in selected for role, text in exchange
        )
        conversations.append(prefix + "".join(turns))
        byte_count += len(conversations[-1].encode())
    return conversations


def _generate_exchanges(load_corpus: Callable[[str], list[str]]) -> Iterator[list[tuple[str, str]]]:
    """One exchange in four has a tool call, which returns source code."""
    rng, files = random.Random(1), iter(load_corpus("code"))
    for question, passage in zip(load_corpus("queries"), load_corpus("prose"), strict=False):
        turns = [("user", question)]
        if rng.random() < 0.25 and (source := next(files, None)):
            call = {"name": "search_files", "arguments": {"query": question}}
            turns += [("assistant", json.dumps(call)), ("tool", source[:2000])]
        yield [*turns, ("assistant", passage[: rng.randint(100, 2000)])]
