"""The page and `/docs` behind nginx, on a server with a root path and an API key."""

import json
import re
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
from playwright.sync_api import expect

from tests.service.compat.support import KEY, SMOL, load_reference
from tests.service.page.support import fill_form, get_texts, run_command, wait_for_result
from tests.service.server_process import ServerProcess
from tests.support.programs import require_program, run_nginx

ROOT_PATH = "/tools/text"


@pytest.fixture(scope="module")
def upstream():
    require_program("nginx")
    flags = f"--model={SMOL}", f"--api-key={KEY}", f"--root-path={ROOT_PATH}"
    with ServerProcess(*flags) as server:
        yield server


@contextmanager
def run_proxy(upstream, strips_prefix):
    with run_nginx([upstream.port], f"{ROOT_PATH}/", "/" if strips_prefix else "") as port:
        yield SimpleNamespace(home=f"http://127.0.0.1:{port}{ROOT_PATH}/")


@pytest.mark.parametrize("strips_prefix", [False, True])
def test_page_works_behind_proxy(visit, upstream, strips_prefix):
    with run_proxy(upstream, strips_prefix) as proxy:
        page = wait_for_result(visit(proxy))
        fill_form(page, key=KEY, text="Hello world")
        assert get_texts(page, ".token") == ["Hello", " world"]
        command = page.text_content("#curl")
        assert f"{proxy.home}v1/encode" in command
        expected = [load_reference(SMOL).encode("Hello world").ids]
        assert run_command(command, TOKENPORT_API_KEY=KEY)["input_ids"] == expected
        page.get_by_role("link", name="API reference").click()
        expect(page.locator(".opblock").first).to_be_visible()


def remove_schemas(document):
    """Swagger UI spends most of its time on schemas, which do not affect a request's content.

    `test_docs.py` validates the examples against them, and opens the unmodified document.
    """
    text = re.sub(r'"\$ref": "[^"]*"', '"type": "object"', json.dumps(document))
    return json.loads(text) | {"components": document["components"] | {"schemas": {}}}


def test_every_docs_example_succeeds_after_authorizing(visit, upstream):
    document = upstream.client.get("/openapi.json").json()
    paths = document["paths"]
    operations = [operation for path in paths.values() for operation in path.values()]
    assert paths["/tokenizer_info"]["get"]["security"]
    with run_proxy(upstream, strips_prefix=True) as proxy:
        page = visit(proxy, "docs", {"openapi.json": remove_schemas(document)})
        page.click(".auth-wrapper .authorize")
        page.fill(".auth-container input", KEY)
        page.keyboard.press("Enter")
        page.click(".btn-done")
        for operation in operations:
            block = page.locator(f".opblock[id$='-{operation['operationId']}']")
            block.locator(".opblock-summary-control").dispatch_event("click")
            block.locator(".responses-table").wait_for()  # Until then, Execute does nothing.
            content = operation.get("requestBody", {}).get("content", {})
            titles = content["application/json"]["examples"] if content else [None]
            for index, title in enumerate(titles):
                if index:  # The first is selected by default.
                    block.locator(".examples-select-element").select_option(title)
                with page.expect_response(f"{proxy.home}**") as pending:
                    block.locator(".execute").dispatch_event("click")
                response = pending.value
                assert response.status == 200, (response.url, title, response.text())
                if title:
                    expected = content["application/json"]["examples"][title]["value"]
                    assert response.request.post_data_json == expected
            block.locator(".opblock-summary-control").dispatch_event("click")
