"""The legal requests that cost each route the most. Bodies are made when they are sent."""

import json
import random

from tests.service.server_process import SAFETENSORS, build_binary_request

MIB = 1 << 20
SIZE = 63 * MIB
# One repeats its tools in every turn, and one loops for ever without writing.
TEMPLATES = {
    "repeats": "{% for m in messages %}{{ m.content }}{{ tools | tojson }}{% endfor %}",
    "spins": "{% for a in messages %}{% for b in messages %}{% for c in messages %}"
    "{% endfor %}{% endfor %}{% endfor %}",
}
ENDLESS = "a template that never ends"
EVERYTHING = {
    f"return_{name}": True
    for name in ("offsets_mapping", "word_ids", "sequence_ids", "special_tokens_mask")
}


def make_dots(size=SIZE):
    return ". " * (size // 2)


def make_wide_text(size=SIZE):
    """One emoji makes Python hold four bytes for each of the others."""
    return "🦀" + make_dots(size)


def make_ligatures(size=20 * MIB):
    return "\ufdfa" * (size // 3)


def make_dna(size):
    return "".join(random.Random(0).choices("ACGT", k=MIB)) * (size // MIB)


def make_minified_code():
    return "a(b,c){d=e[f]+g.h;}" * (60 * MIB // 19)


def repeat_text(text="a b", count=MIB):
    return [text] * count


def make_long_tokens():
    return [35496] * (SIZE // 6)  # GPT-2's longest token, of 128 bytes


def make_partial_ids():
    return [64] * 12_000_000 + [172]  # It ends inside a character.


def make_turns(count=8192, content="a"):
    return [{"role": ("user", "assistant")[n % 2], "content": content} for n in range(count + 1)]


def make_tool(size=MIB // 2):
    return {"name": "f", "description": "word " * (size // 5), "parameters": {}}


def make_conversations(shape=lambda messages, tools: {"messages": messages, "tools": tools}):
    tools = [{"type": "function", "function": make_tool()}]
    return {
        "a tool in each of 8,192 turns": lambda: {"model": "repeats", **shape(make_turns(), tools)},
        ENDLESS: lambda: {"model": "spins", **shape(make_turns(), tools)},
        "one huge message": lambda: {
            "model": "chat",
            **shape(make_turns(0, make_wide_text()), tools),
        },
        "the longest prompt": lambda: {
            "model": "chat",
            **shape(make_turns(0, make_wide_text(31 * MIB)), []),
        },
        "typed special tokens": lambda: {
            "model": "chat",
            **shape(make_turns(0, "<|im_end|>" * (31 * MIB // 11)), []),
        },
    }


def to_anthropic(messages, tools):
    return {"messages": messages, "tools": [{**t["function"], "input_schema": {}} for t in tools]}


def to_responses(messages, tools):
    return {"input": messages, "tools": [{"type": "function", **t["function"]} for t in tools]}


def make_decode_cases(key, nest=lambda ids: ids):
    return {
        "the longest token": lambda: {key: nest(make_long_tokens())},
        "ids that end inside a character": lambda: {key: nest(make_partial_ids())},
        "a million rows": lambda: {key: [[64] * 20] * MIB},
    }


def make_infer_body(texts, **more):
    tensor = {"name": "texts", "datatype": "BYTES", "shape": [len(texts)], "data": texts}
    return {"inputs": [tensor], **more}


INVALID_TITLES = ("four million fields", "lists that nobody reads")
"""Within every limit, and refused once they are parsed."""
TEXTS = {
    "dots": lambda: {"texts": make_dots()},
    "U+FDFA": lambda: {"model": "xlmr", "texts": make_ligatures(), "max_length": 8},
    "DNA": lambda: {"texts": make_dna(SIZE)},
    "DNA within the limit": lambda: {"texts": [make_dna(15 * MIB)] * 4},
    "U+FDFA within the limit": lambda: {"model": "xlmr", "texts": [make_ligatures(4 * MIB)] * 4},
    "minified code": lambda: {"model": "xlmr", "texts": make_minified_code()},
    "a model on the reference library": lambda: {"model": "slow", "texts": make_dots(8_000_000)},
    "many texts on the reference library": lambda: {
        "model": "slow",
        "texts": repeat_text(make_dots(800), 9999),
    },
    "one word a list": lambda: {"texts": [["a"]] * MIB, "is_split_into_words": True},
    "four million words": lambda: {"texts": [["ab"] * 4_000_000], "is_split_into_words": True},
    "one text beside a million": lambda: {"texts": make_dots(MIB), "text_pairs": repeat_text()},
    "four million fields": lambda: {f"{n:x}": None for n in range(4_000_000)},
    "lists that nobody reads": lambda: {"texts": "a", "tools": [[[]]] * MIB},
    **make_conversations(),
}
PROMPTS = {
    "token strings": lambda: {"prompt": make_wide_text(), "return_token_strs": True},
    "a million prompts": lambda: {
        "prompt": repeat_text(make_wide_text(50)),
        "return_token_strs": True,
    },
    **make_conversations(),
}
WORST_CASES = {
    "/v1/encode": {
        **TEXTS,
        "every output": lambda: {"texts": make_dots(24 * MIB), "dtype": "int64", **EVERYTHING},
        "token strings": lambda: {"texts": make_dots(), "return_tokens": True},
        "many conversations": lambda: {"model": "chat", "messages": [make_turns(0)] * 65_536},
        "padding": lambda: {
            "texts": repeat_text("", 250),
            "padding": "max_length",
            "max_length": 500_000,
        },
        "windows": lambda: {
            "texts": make_dots(MIB // 2),
            "max_length": 400,
            "stride": 399,
            "return_overflowing_tokens": True,
        },
        "safetensors": lambda: build_binary_request([make_dots()], model="gpt2"),
    },
    "/v1/count": TEXTS,
    "/v1/decode": make_decode_cases("ids", lambda ids: [ids])
    | {"a million streams": lambda: {"ids": [[172] * 9] * MIB, "stream": True, "stop": ["ab"]}},
    "/v1/chunk": {
        "dots": lambda: {"texts": make_dots(), "max_length": 2},
        "overlap": lambda: {"texts": make_dots(MIB), "max_length": 1000, "stride": 999},
        "a million texts": lambda: {"texts": repeat_text(make_dots(50)), "max_length": 8},
        "DNA": lambda: {"texts": make_dna(4 * MIB), "max_length": 64},
    },
    "/tokenize": {
        **PROMPTS,
        "pieces": lambda: {"content": make_dots(), "with_pieces": True},
        "mixed content": lambda: {"content": ["a b", 64] * (MIB // 2)},
        "TEI": lambda: {"inputs": make_dots(16 * MIB)},
        "TEI with long spans": lambda: {"model": "xlmr", "inputs": make_ligatures(3 * MIB)},
    },
    "/v1/tokenize": PROMPTS,
    "/detokenize": make_decode_cases("tokens"),
    "/v1/detokenize": make_decode_cases("tokens"),
    "/decode": make_decode_cases("ids"),
    "/v1/completions/render": {
        "offsets": lambda: {"prompt": make_dots(), "return_token_offsets": True},
        "a million prompts": lambda: {"prompt": repeat_text(), "return_token_offsets": True},
        "ids": lambda: {"prompt": [64] * 4_000_000},
    },
    "/v1/chat/completions/render": make_conversations(),
    "/apply-template": make_conversations(),
    "/v1/messages/render": make_conversations(to_anthropic),
    "/v1/messages/count_tokens": make_conversations(to_anthropic),
    "/v1/responses/render": make_conversations(to_responses),
    "/v1/responses/input_tokens": make_conversations(to_responses),
    "/v1/chat/completions/input_tokens": make_conversations(),
    "/v2/models/{model:path}/infer": {
        "token strings": lambda: make_infer_body([make_dots()], outputs=[{"name": "tokens"}]),
        "a million texts": lambda: make_infer_body(
            repeat_text(make_wide_text(50)), parameters=EVERYTHING
        ),
    },
}


def serialize_body(cases):
    """The body, and its type."""
    if isinstance(cases, bytes):
        return cases, SAFETENSORS
    body = json.dumps({"model": "gpt2", **cases}, ensure_ascii=False, separators=(",", ":"))
    return body.encode(), "application/json"
