"""The recipes in `docs/chunks.md` and in the error of `len`, in LangChain and LlamaIndex."""

import re

import pytest

from tests.support.loading import ROOT, load_shared_model

MAX_LENGTH = 128
DOCUMENT = " ".join(
    f"Boat {index} left the harbour at dawn, and returned with the tide." for index in range(120)
)


def run_recipe(tokenizer):
    """The variables that the section's code blocks define. The asserts hold only for BERT."""
    page = (ROOT / "docs" / "chunks.md").read_text(encoding="utf-8")
    section = page.split("## Other splitters")[1].split("\n## ")[0]
    code = "\n".join(re.findall(r"```py(?:thon)?\n(.*?)```", section, re.DOTALL))
    variables = {"tokenizer": tokenizer}
    exec(compile(code, "chunks.md", "exec", optimize=1), variables)
    return variables


# RoBERTa has one token for " harbour" and two for "harbour", which may start a chunk.
@pytest.mark.parametrize(("model", "margin"), [("bert-base-uncased", 0), ("roberta-base", 1)])
@pytest.mark.parametrize("splitter_name", ["langchain_splitter", "llama_index_splitter"])
def test_chunks_have_the_requested_length(model, margin, splitter_name):
    tokenizer = load_shared_model(model)[0]
    chunks = run_recipe(tokenizer)[splitter_name].split_text(DOCUMENT)
    token_counts = tokenizer.count(chunks).counts
    assert " ".join(chunks) == DOCUMENT
    assert MAX_LENGTH - 3 <= min(token_counts[:-1]) <= max(token_counts) <= MAX_LENGTH + margin


def test_len_error_gives_the_documented_recipe():
    tokenizer = load_shared_model("bert-base-uncased")[0]
    with pytest.raises(TypeError) as caught:
        len(tokenizer.encode(DOCUMENT))
    expression = str(caught.value).split("`")[1]
    ids = eval(expression, {"tokenizer": tokenizer, "text": DOCUMENT})
    assert ids.tolist() == run_recipe(tokenizer)["encode_text"](DOCUMENT).tolist()
