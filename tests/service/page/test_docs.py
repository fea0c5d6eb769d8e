"""The reference at `/docs`, and its examples."""

from urllib.parse import quote

import pytest
from jsonschema import Draft202012Validator
from playwright.sync_api import expect

from tests.service.compat.support import GPT2, SMOL, load_reference


def list_example_requests(operation, path):
    """The URL, query and body of each example, as Swagger UI fills them in."""
    parameters = {"path": {}, "query": {}}
    for parameter in operation.get("parameters", ()):
        if parameter.get("required") or "example" in parameter:
            parameters[parameter["in"]][parameter["name"]] = parameter["example"]
    url = path.format_map(
        {name: quote(value, safe="") for name, value in parameters["path"].items()}
    )
    if "requestBody" not in operation:
        return [(url, parameters["query"], None)]
    examples = operation["requestBody"]["content"]["application/json"]["examples"]
    return [(url, parameters["query"], example["value"]) for example in examples.values()]


@pytest.mark.parametrize("name", ["multi_model_server", "restricted_server"])
def test_every_example_succeeds_and_matches_schemas(request, name):
    server = request.getfixturevalue(name)
    document = server.client.get("/openapi.json").json()

    def validate_schema(instance, description):
        schema = description["content"]["application/json"]["schema"]
        Draft202012Validator(schema | {"components": document["components"]}).validate(instance)

    for path, operations in document["paths"].items():
        for method, operation in operations.items():
            examples = list_example_requests(operation, path)
            assert examples or (
                name == "restricted_server" and "No served model" in operation["description"]
            )
            for url, query, body in examples:
                response = server.client.request(method, url, params=query, json=body)
                assert response.status_code == 200, (url, body, response.text)
                if body:
                    validate_schema(body, operation["requestBody"])
                    validate_schema(response.json(), operation["responses"]["200"])
    error_body = server.post("/v1/encode", model="unknown").json()
    validate_schema(error_body, document["paths"]["/v1/encode"]["post"]["responses"]["404"])


def test_example_ids_come_from_served_model(restricted_server):
    operation = restricted_server.client.get("/openapi.json").json()["paths"]["/decode"]["post"]
    [(_, _, body)] = list_example_requests(operation, "/decode")
    assert body == {"ids": load_reference(GPT2).encode("The ferry leaves at dawn.").ids}
    assert [(parameter["name"], parameter["in"]) for parameter in operation["parameters"]] == [
        ("model", "query")
    ]


def test_examples_run_in_browser_without_external_requests(visit, multi_model_server):
    page = visit(multi_model_server, "docs")
    for name, expected in [
        ("v2_models_model_path_infer", "input_ids"),
        ("v1_chat_completions_render", SMOL),
    ]:
        operation = page.locator(f".opblock[id$=-{name}]")
        operation.locator(".opblock-summary-control").click()
        operation.get_by_role("button", name="Execute").click()
        expect(operation.locator(".live-responses-table tbody .response-col_status")).to_have_text(
            "200"
        )
        expect(operation.locator(".live-responses-table")).to_contain_text(expected)
