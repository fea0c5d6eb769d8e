"""The tokenizers to time, and where their files are."""

from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import snapshot_download

HUB_NAMES = {
    "bert-base-uncased": "google-bert/bert-base-uncased",
    "gpt2": "openai-community/gpt2",
    "roberta-base": "FacebookAI/roberta-base",
    "xlm-roberta-base": "FacebookAI/xlm-roberta-base",
    "SmolLM2-135M-Instruct": "HuggingFaceTB/SmolLM2-135M-Instruct",
}
_FILES = ["tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "config.json"]


@dataclass(frozen=True)
class Model:
    name: str
    directory: Path


def find_model(name: str, directory: Path | None = None) -> Model:
    """`directory/name` if it exists, else the Hub's copy, else GPT-2 as a substitute."""
    if directory is not None and (directory / name).is_dir():
        return Model(name, directory / name)
    if name not in HUB_NAMES:
        return find_model("gpt2", directory)
    return Model(name, Path(snapshot_download(HUB_NAMES[name], allow_patterns=_FILES)))
