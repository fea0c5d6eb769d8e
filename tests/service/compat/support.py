"""Models, templates and reference tokenizers for the protocol tests."""

from functools import cache

import pytest
from tokenizers import Tokenizer

from tests.support.data import DATA_DIRECTORY, load_tricky_texts

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
GPT2 = "openai-community/gpt2"
T5 = "google-t5/t5-small"
KEY = "open-sesame"

ECHO_TEMPLATE = "{{ messages | tojson }}\n{{ tools | tojson }}"
PARTS_TEMPLATE = (
    "{% for m in messages %}{{ m.role if m.role != 'developer' else 'dev' }}"
    "{% if m.content is string %}({{ m.content }}){% else %}"
    "{% for part in m.content %}[{{ part.text }}]{% endfor %}{% endif %}{% endfor %}"
    "{{ reasoning_effort }}{{ enable_thinking }}{{ documents or '' }}"
)


@cache
def load_reference(name):
    tokenizer = Tokenizer.from_pretrained({"gpt2": GPT2, "t5": T5}.get(name, name))
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return tokenizer


def load_short_tricky_texts():
    """Omits very long texts, which would only enlarge padded responses."""
    return [text for text in load_tricky_texts() if len(text) < 5000]


def require_data_file(name):
    if DATA_DIRECTORY is None or not (DATA_DIRECTORY / name).exists():
        pytest.skip(f"TOKENPORT_TEST_DATA has no {name}")
    return DATA_DIRECTORY / name


def make_message(role, content, **fields):
    return {"role": role, "content": content, **fields}
