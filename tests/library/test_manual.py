"""The manual's examples run, and what they assert holds."""

import re

import pytest

from tests.support.loading import ROOT


@pytest.mark.parametrize(
    "name", ["library", "chat", "images", "decoding", "transformers", "chunks", "corpora"]
)
def test_page_examples_pass(name):
    page = (ROOT / "docs" / f"{name}.md").read_text(encoding="utf-8")
    examples = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    assert examples
    exec("\n".join(examples), {})
