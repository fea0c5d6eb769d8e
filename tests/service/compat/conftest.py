import pytest

from tests.service.compat.support import ECHO_TEMPLATE, GPT2, KEY, MINILM, PARTS_TEMPLATE, SMOL, T5
from tests.service.server_process import ServerProcess


@pytest.fixture(scope="package")
def smol_server():
    """Serves the model that the other servers' responses were recorded with."""
    with ServerProcess(f"--model={SMOL}") as server:
        yield server


@pytest.fixture(scope="package")
def multi_model_server(tmp_path_factory):
    """Three model families. Two have a chat template that prints its input."""
    directory = tmp_path_factory.mktemp("templates")
    (directory / "echo.jinja").write_text(ECHO_TEMPLATE)
    (directory / "parts.jinja").write_text(PARTS_TEMPLATE)
    with ServerProcess(
        f"--model={MINILM}",
        f"--model=gpt2={GPT2}",
        f"--model=t5={T5}",
        f"--chat-template=gpt2={directory / 'echo.jinja'}",
        f"--chat-template=t5={directory / 'parts.jinja'}",
    ) as server:
        yield server


@pytest.fixture(scope="package")
def restricted_server():
    """Has an API key and low limits. Its `client` sends the key."""
    limits = "--max-texts=4", "--max-body-bytes=20000", "--max-reply-bytes=20000"
    with ServerProcess(f"--model=gpt2={GPT2}", f"--api-key={KEY}", *limits) as server:
        server.client.headers["authorization"] = f"Bearer {KEY}"
        yield server
