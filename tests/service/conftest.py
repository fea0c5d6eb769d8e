import json

import pytest
import tokenizers

from tests.service.server_process import BERT, GPT2, ROOT, ServerProcess

TEMPLATE = "{% for m in messages %}[CLS]{{ m.role }}: {{ m.content }}{% endfor %}{{ ending }}"


@pytest.fixture(scope="session")
def references():
    return {
        "bert": tokenizers.Tokenizer.from_pretrained(BERT),
        "gpt2": tokenizers.Tokenizer.from_pretrained(GPT2),
    }


@pytest.fixture(scope="session")
def tricky_texts():
    lines = (ROOT / "tests/data/tricky.jsonl").read_text(encoding="utf-8").rstrip().split("\n")
    return [case["text"] for case in map(json.loads, lines) if "text" in case]


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    """Serves GPT-2, and BERT with a chat template that has a byte order mark and CRLF."""
    template = tmp_path_factory.mktemp("chat") / "template.jinja"
    template.write_text(TEMPLATE + "\n", encoding="utf-8-sig", newline="\r\n")
    models = (f"--model=bert={BERT}", f"--model=gpt2={GPT2}")
    with ServerProcess(*models, f"--chat-template=bert={template}") as running:
        yield running
