from functools import cache

import pytest

from tests.support.chat_models import create_model_directory
from tokenport import Tokenizer


@pytest.fixture(scope="session")
def chat_model(tmp_path_factory):
    """Returns a function that loads one of `chat_models.MODELS`."""
    parent = tmp_path_factory.mktemp("chat-models")
    return cache(
        lambda name: Tokenizer.load(
            create_model_directory(name, parent), device="cpu", memo_bytes=1 << 20
        )
    )
