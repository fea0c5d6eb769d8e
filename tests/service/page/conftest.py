import pytest
from playwright.sync_api import sync_playwright

from tests.service.compat.support import KEY, SMOL, load_reference
from tests.service.page.support import wait_for_result
from tests.service.server_process import BERT, GPT2, ServerProcess
from tests.support.model_directories import write_model
from tests.support.programs import require_program


@pytest.fixture(scope="package")
def multi_model_server(tmp_path_factory):
    """Under a root path. Only the last model has a chat template, and its name has a slash."""
    config = {"truncation_side": "left"}
    left = write_model(
        tmp_path_factory.mktemp("left"), load_reference(BERT), tokenizer_config=config
    )
    xlmr = "FacebookAI/xlm-roberta-base"
    models = f"bert={BERT}", f"left={left}", f"xlmr={xlmr}", f"gpt2={GPT2}", SMOL
    with ServerProcess(
        *(f"--model={model}" for model in models), "--root-path=/tools/text"
    ) as server:
        server.home = f"{server.url}/tools/text/"
        yield server


@pytest.fixture(scope="package")
def restricted_server():
    """One model without a chat template, and a key."""
    with ServerProcess(f"--model={GPT2}", f"--api-key={KEY}") as server:
        server.home = f"{server.url}/"
        server.client.headers["authorization"] = f"Bearer {KEY}"
        yield server


@pytest.fixture(scope="module")
def browser():
    """Module-scoped, because Playwright runs an event loop in this thread, which breaks others."""
    chromium = require_program("chromium", "google-chrome")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture
def visit(browser):
    """Opens a page. Fails if a script throws, or requests a URL outside the server's root."""
    errors = []

    def visit(server, path="", mock_responses=None):
        page = context.new_page()
        for mock_path, document in (mock_responses or {}).items():
            page.route(server.home + mock_path, lambda route, _, d=document: route.fulfill(json=d))
        page.on("pageerror", lambda error: errors.append(error))
        page.on("console", lambda line: "Security Policy" in line.text and errors.append(line))
        page.on(
            "request",
            lambda request: request.url.startswith(server.home) or errors.append(request.url),
        )
        page.goto(server.home + path)
        return page

    with browser.new_context(has_touch=True) as context:
        context.set_default_timeout(10_000)
        yield visit
    assert errors == []


@pytest.fixture
def page(visit, multi_model_server):
    return wait_for_result(visit(multi_model_server))
