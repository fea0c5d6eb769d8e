"""Directories of chat models, assembled from the vendors' vocabularies and templates."""

import json
from importlib.resources import files
from pathlib import Path
from typing import NamedTuple

import pytest

from tests.support.data import DATA_DIRECTORY


class ChatModelSpec(NamedTuple):
    vocabulary: str
    template: str | None
    bos: str | None
    eos: str
    model_type: str = "llama"
    architecture: str = "LlamaForCausalLM"


DEEPSEEK = ("<｜begin▁of▁sentence｜>", "<｜end▁of▁sentence｜>")
# Where a vendor's vocabulary is unavailable, another serves to compare the rendered texts.
MODEL_SPECS = {
    "qwen3": ChatModelSpec("qwen2", "qwen3", None, "<|im_end|>"),
    "qwen2.5": ChatModelSpec("qwen2", "qwen2.5-instruct", None, "<|im_end|>"),
    "kimi-k2": ChatModelSpec("qwen2", "kimi-k2", None, "<|im_end|>"),
    "llama-3.1": ChatModelSpec("llama3", "llama-3.1-instruct", "<|begin_of_text|>", "<|eot_id|>"),
    "mistral-nemo": ChatModelSpec("mistral-v3", "mistral-nemo-instruct", "<s>", "</s>"),
    "gemma-2": ChatModelSpec("mistral-v3", "gemma-2-it", "<s>", "</s>"),
    "gemma-4": ChatModelSpec("mistral-v3", "gemma-4", "<s>", "</s>"),
    "gpt-oss-template": ChatModelSpec("gpt-oss", "gpt-oss", None, "<|return|>"),
    "gpt-oss": ChatModelSpec(
        "gpt-oss", "gpt-oss", None, "<|return|>", "gpt_oss", "GptOssForCausalLM"
    ),
    "deepseek-r1": ChatModelSpec("deepseek-v4", "deepseek-r1", *DEEPSEEK),
    "deepseek-v3.2": ChatModelSpec(
        "deepseek-v4", None, *DEEPSEEK, "deepseek_v32", "DeepseekV32ForCausalLM"
    ),
    "deepseek-v4": ChatModelSpec(
        "deepseek-v4", None, *DEEPSEEK, "deepseek_v4", "DeepseekV4ForCausalLM"
    ),
}
# The files that come with mistral-common, and their names in Mistral's repositories.
MISTRAL_FILES = {
    "mistral-tekken": ("tekken_240911.json", "tekken.json"),
    "mistral-tekken-v13": ("tekken_240911.json", "tekken.json"),
    "mistral-v3": ("mistral_instruct_tokenizer_240323.model.v3", "tokenizer.model.v3"),
    "mistral-v7": ("mistral_instruct_tokenizer_241114.model.v7", "tokenizer.model.v7"),
}
MODELS = (*MODEL_SPECS, *MISTRAL_FILES)
MAX_LENGTH = 4096


def get_data_file(name):
    if DATA_DIRECTORY is None or not (DATA_DIRECTORY / name).is_file():
        pytest.skip(f"TOKENPORT_TEST_DATA has no {name}")
    return DATA_DIRECTORY / name


def read_template(name):
    return get_data_file(f"chat-templates/{name}.jinja").read_text(encoding="utf-8")


def create_model_directory(name, parent):
    directory = Path(parent) / name
    directory.mkdir(parents=True)
    if name in MISTRAL_FILES:
        _write_mistral(name, directory)
        return directory
    spec = MODEL_SPECS[name]
    vocabulary = get_data_file(f"tokenizers/{spec.vocabulary}/tokenizer.json")
    (directory / "tokenizer.json").symlink_to(vocabulary.resolve())
    if spec.template:
        (directory / "chat_template.jinja").write_text(read_template(spec.template), "utf-8")
    tokens = {"bos_token": spec.bos, "eos_token": spec.eos}
    _write_json(
        directory / "tokenizer_config.json", tokenizer_class="PreTrainedTokenizerFast", **tokens
    )
    _write_config(directory, spec.model_type, spec.architecture)
    return directory


def _write_mistral(name, directory):
    packaged, published = MISTRAL_FILES[name]
    content = (files("mistral_common") / "data" / packaged).read_bytes()
    if name.startswith("mistral-tekken"):
        content = _shrink_tekken(json.loads(content), is_v13=name.endswith("v13"))
    (directory / published).write_bytes(content)
    (directory / "consolidated.safetensors").write_bytes((2).to_bytes(8, "little") + b"{}")
    _write_config(directory, "mistral", "MistralForCausalLM")


def _shrink_tekken(tekken, is_v13):
    """Retains 8,000 tokens, which load much faster. `is_v13` synthesizes a file of version 13."""
    tekken["vocab"] = tekken["vocab"][:8000]
    tekken["config"] |= {"default_vocab_size": 9000, "num_vocab_tokens": 8000}
    tekken.pop("image", None)
    if is_v13:
        names = "INST AVAILABLE_TOOLS TOOL_RESULTS SYSTEM_PROMPT THINK".split()  # noqa: SIM905
        tokens = ["<unk>", "<s>", "</s>", "<pad>", "[TOOL_CALLS]", "[TOOL_CONTENT]", "[ARGS]"]
        tokens += ["[CALL_ID]", "[PREFIX]", "[MIDDLE]", "[SUFFIX]"]
        tokens += [f"[{slash}{name}]" for name in names for slash in ("", "/")]
        tekken["config"]["version"] = "v13"
        tekken["special_tokens"] = [
            {"rank": rank, "token_str": token, "is_control": True}
            for rank, token in enumerate(tokens)
        ]
    return json.dumps(tekken).encode()


def _write_config(directory, model_type, architecture):
    _write_json(
        directory / "config.json",
        model_type=model_type,
        architectures=[architecture],
        max_position_embeddings=MAX_LENGTH,
        vocab_size=262144,
    )


def _write_json(file, **fields):
    file.write_text(json.dumps(fields), "utf-8")
