"""The manual matches the server."""

import re
import subprocess

from tests.service.server_process import ROOT, ServerProcess
from tokenport_service.routes.native.encode import EncodeRequest
from tokenport_service.settings import Settings


def test_docs_list_every_field_flag_and_metric(server):
    api, operations = ((ROOT / f"docs/{page}.md").read_text() for page in ("api", "operations"))
    metrics = re.findall(r"# TYPE tokenport_(\w+)", server.client.get("/metrics").text)
    flags = [f"--{name.replace('_', '-')}" for name in Settings.model_fields]
    assert [name for name in EncodeRequest.model_fields if f"`{name}`" not in api] == []
    assert [name for name in [*flags, *metrics] if f"`{name}" not in operations] == []


def test_schemas_have_no_prefix_items(server):
    """Many OpenAPI tools misread that keyword, which pydantic uses for a tuple."""
    assert "prefixItems" not in server.client.get("/openapi.json").raise_for_status().text


def test_api_doc_examples_return_documented_responses():
    page = (ROOT / "docs/api.md").read_text()
    with ServerProcess() as server:
        page = page.replace("localhost:8000", f"127.0.0.1:{server.port}")
        examples = re.findall(r"```sh\n([^`]*)```\n\n```json\n(.*?)\n```", page, re.DOTALL)
        assert len(examples) == 4
        for command, expected in examples:
            assert subprocess.check_output(command, shell=True, text=True) == expected
        names = {}
        exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], names)
        assert names["batch"]["input_ids"].shape == (2, 6)
