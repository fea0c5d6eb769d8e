"""A fingerprint changes with what determines ids, and with nothing else."""

import json
import shutil

import pytest

from tests.support.loading import run_python
from tests.support.model_directories import make_byte_level_tokenizer, write_model
from tokenport import Tokenizer
from tokenport.loading.model import load_model
from tokenport_service.models import read_models
from tokenport_service.settings import Settings

FILES = {
    "tokenizer_config": {"chat_template": "{{ messages }}", "eos_token": "<|endoftext|>"},
    "config": {"model_type": "qwen2", "max_position_embeddings": 64},
    "generation_config": {"eos_token_id": 257},
    "config_sentence_transformers": {"prompts": {"query": "q: ", "document": "d: "}},
    "preprocessor_config": {"image_processor_type": "Qwen2VLImageProcessor", "patch_size": 14},
    "processor_config": {},
}


def compute_fingerprint(directory, special_tokens=("<a>",), **changes):
    files = {name: values | changes.get(name, {}) for name, values in FILES.items()}
    write_model(directory, make_byte_level_tokenizer(*special_tokens), **files)
    return load_model(directory).info.fingerprint


def test_each_setting_that_determines_ids_changes_the_fingerprint(tmp_path):
    changes = [
        {},
        {"special_tokens": ("<b>",)},
        {"tokenizer_config": {"chat_template": "{{ messages }} "}},
        {
            "tokenizer_config": {
                "chat_template": [{"name": "tool_use", "template": "{{ messages }}"}]
            }
        },
        {"tokenizer_config": {"eos_token": "<a>"}},
        {"tokenizer_config": {"pad_token": "<a>"}},
        {"tokenizer_config": {"padding_side": "left"}},
        {"tokenizer_config": {"truncation_side": "left"}},
        {"tokenizer_config": {"split_special_tokens": True}},
        {"tokenizer_config": {"model_input_names": ["input_ids", "token_type_ids"]}},
        {"tokenizer_config": {"auto_map": {"AutoTokenizer": ["tokenization_kimi.Tokenizer"]}}},
        {"config": {"max_position_embeddings": 65}},
        {"config": {"model_type": "deepseek_v4"}},
        {"config": {"architectures": ["DeepseekV4ForCausalLM"]}},
        {"generation_config": {"eos_token_id": [257, 258]}},
        {"config_sentence_transformers": {"prompts": {"query": "d: ", "document": "q: "}}},
        {"config_sentence_transformers": {"default_prompt_name": "query"}},
        {"preprocessor_config": {"patch_size": 16}},
        {"preprocessor_config": {"image_processor_type": "Gemma4ImageProcessor"}},
        {"processor_config": {"image_seq_len": 64}},
    ]
    results = [compute_fingerprint(tmp_path / str(i), **change) for i, change in enumerate(changes)]
    assert [
        change for change, x in zip(changes, results, strict=True) if results.count(x) > 1
    ] == []


@pytest.mark.parametrize(
    "change",
    [
        {"tokenizer_config": {"name_or_path": "/models/a", "clean_up_tokenization_spaces": True}},
        {"tokenizer_config": {"auto_map": {"AutoTokenizer": ["tokenization_other.Tokenizer"]}}},
        {"config": {"num_hidden_layers": 2, "vocab_size": 1024}},
        {"generation_config": {"temperature": 0.5}},
        {"config_sentence_transformers": {"prompts": {"document": "d: ", "query": "q: "}}},
        {"preprocessor_config": {"image_mean": [0.5] * 3, "_name_or_path": "/models/a"}},
    ],
)
def test_other_settings_leave_the_fingerprint_unchanged(tmp_path, change):
    assert compute_fingerprint(tmp_path / "a", **change) == compute_fingerprint(tmp_path / "b")


def test_fingerprint_is_independent_of_path_formatting_resources_and_process(tmp_path):
    expected = compute_fingerprint(tmp_path / "a")
    directory = shutil.copytree(tmp_path / "a", tmp_path / "b")
    file = directory / "tokenizer.json"
    file.write_text(json.dumps(json.loads(file.read_bytes()), indent=3, sort_keys=True))
    for resources in ({"device": "cpu"}, {"device": "auto", "threads": 1, "memo_bytes": 0}):
        assert Tokenizer.load(directory, **resources).info.fingerprint == expected
    code = (
        "import sys, tokenport.loading.model as m; print(m.load_model(sys.argv[1])[1].fingerprint)"
    )
    assert run_python("-c", code, directory, PYTHONHASHSEED="1").strip() == expected


def test_only_flags_that_determine_ids_change_the_fingerprint(tmp_path):
    expected = compute_fingerprint(directory := tmp_path / "model")
    (template := tmp_path / "template.jinja").write_text("{{ messages[0] }}")

    def read_fingerprint(**flags):
        settings = Settings(model=(f"m={directory}",), **{k: (v,) for k, v in flags.items()})
        return read_models(settings)["m"].info.fingerprint

    assert read_fingerprint(alias="a=m", engine_model_name="other") == expected
    changed = {
        read_fingerprint(max_length="9"),
        read_fingerprint(chat_template=str(template)),
        read_fingerprint(default_chat_template_kwargs='{"a": 1, "b": false}'),
        read_fingerprint(default_chat_template_kwargs='{"a": 1, "b": true}'),
    }
    assert len(changed - {expected}) == 4
    assert read_fingerprint(default_chat_template_kwargs='{"b": true, "a": 1}') in changed
