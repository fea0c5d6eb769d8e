"""A chat dataset to ids and assistant masks, beside `datasets.map` with `apply_chat_template`."""

import random
import statistics
import time
from itertools import islice
from typing import Any

from bench.harness.comparison import BenchSettings
from bench.harness.report import format_ratio, print_table

BASELINE, ACCELERATED, TOKENPORT = "apply_chat_template", "with accelerate", "encode_chat"
CONVERSATION_COUNT, WARM_UP_COUNT = 1000, 100
OPTIONS = {"add_generation_prompt": False, "return_assistant_tokens_mask": True}
_CHATML = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n"
    "{% if message.role == 'assistant' %}"
    "{% generation %}{{ message.content }}<|im_end|>{% endgeneration %}"
    "{% else %}{{ message.content }}<|im_end|>{% endif %}{{ '\\n' }}{% endfor %}"
)


def compare_masks(settings: BenchSettings) -> None:
    """a chat dataset to ids and masks, beside datasets.map"""
    import datasets

    datasets.disable_progress_bars()
    exchanges = zip(settings.load_corpus("queries"), settings.load_corpus("prose"), strict=False)
    turns = (
        [{"role": "user", "content": question}, {"role": "assistant", "content": passage}]
        for question, passage in exchanges
    )
    rng = random.Random(0)
    conversations = [
        [message for turn in islice(turns, rng.randint(1, 5)) for message in turn]
        for _ in range(CONVERSATION_COUNT + WARM_UP_COUNT)
    ]
    dataset = datasets.Dataset.from_dict({"messages": list(filter(None, conversations))})
    templates, rows = {"ChatML": _CHATML}, []
    if settings.tokenizers:
        files = settings.tokenizers.parent.glob("*/qwen3.8*/chat_template.jinja")
        templates |= {file.parent.name: file.read_text("utf-8") for file in files}
    vocabulary = str(settings.find_model("qwen2").directory / "tokenizer.json")
    for name, template in templates.items():
        rounds = [_time_engines(vocabulary, template, dataset) for _ in range(settings.rounds)]
        micros = [statistics.median(times[engine] for times in rounds) for engine in rounds[0]]
        rows.append((name, *micros, *(format_ratio(micros[0] / value) for value in micros[1:])))
    header = "template", BASELINE, ACCELERATED, TOKENPORT, "accelerate's ratio", "our ratio"
    print_table("Ids and masks, µs of processor time per conversation", header, rows)


def _time_engines(vocabulary: str, template: str, dataset: Any) -> dict[str, float]:
    """Each engine is new, and is timed on conversations that it has not seen."""
    from transformers import TokenizersBackend

    from tokenport import Tokenizer, accelerate

    original = TokenizersBackend(tokenizer_file=vocabulary, chat_template=template)
    accelerated, tokenizer = accelerate(original), Tokenizer.load(original, device="cpu")

    def map_rows(backend: Any, rows: Any) -> Any:
        # Without a fingerprint, `map` would also hash the tokenizer.
        return rows.map(
            lambda row: backend.apply_chat_template(row["messages"], **OPTIONS),
            remove_columns="messages",
            new_fingerprint="masks",
        ).data

    engines = {
        BASELINE: lambda rows: map_rows(original, rows),
        ACCELERATED: lambda rows: map_rows(accelerated, rows),
        TOKENPORT: lambda rows: tokenizer.encode_chat(rows["messages"], **OPTIONS).to_arrow(),
    }
    rows, micros, results = dataset.skip(WARM_UP_COUNT), {}, []
    for engine, encode in engines.items():
        encode(dataset.take(WARM_UP_COUNT))
        start = time.process_time()
        table = encode(rows)
        micros[engine] = 1e6 * (time.process_time() - start) / len(rows)
        results.append([table[name].to_pylist() for name in ("input_ids", "assistant_masks")])
        if results[-1] != results[0]:
            raise SystemExit(f"The ids or masks of {engine} differ from those of {BASELINE}.")
    return micros
