"""The alerts, the dashboard and the ServiceMonitor, with the programs that read them."""

import json
import math
import re
import shutil
import subprocess
import time
from contextlib import suppress
from functools import partial

import httpx
import pytest
import yaml

from tests.service.server_process import BERT, ROOT, ServerProcess, wait_until
from tests.support.programs import find_free_port, require_program, run_process
from tokenport import __version__

ALERTS_FILE = ROOT / "deploy/prometheus/alerts.yaml"
ALERT_QUERIES = {
    rule["alert"]: rule["expr"]
    for group in yaml.safe_load(ALERTS_FILE.read_bytes())["groups"]
    for rule in group["rules"]
}
DASHBOARD = json.loads((ROOT / "deploy/grafana/dashboard.json").read_bytes())


@pytest.fixture(scope="module")
def replicas():
    """Two replicas that have drifted: `bert` differs, and only the second has `extra`."""
    with (
        ServerProcess(f"--model=bert={BERT}", "--workers=2") as first,
        ServerProcess(f"--model=bert={BERT}", f"--model=extra={BERT}", "--max-length=9") as second,
    ):
        yield first, second


def run_query(client, expression, query_time):
    response = client.get("/api/v1/query", params={"query": expression, "time": query_time})
    assert response.status_code == 200, (expression, response.text)
    return response.json()["data"]["result"]


@pytest.fixture(scope="module")
def query(request, tmp_path_factory):
    """Runs a query on a Prometheus that has scraped `replicas` under load."""
    program, directory = require_program("prometheus"), tmp_path_factory.mktemp("prometheus")
    replicas, address = request.getfixturevalue("replicas"), f"127.0.0.1:{find_free_port()}"
    targets = [f"127.0.0.1:{replica.port}" for replica in replicas]
    config = {
        "global": {"scrape_interval": "500ms"},
        "rule_files": [str(ALERTS_FILE)],
        "scrape_configs": [{"job_name": "tokenport", "static_configs": [{"targets": targets}]}],
    }
    (directory / "config.yaml").write_text(yaml.safe_dump(config))
    flags = f"--config.file={directory}/config.yaml", f"--storage.tsdb.path={directory}/data"
    flags += ("--scrape.discovery-reload-interval=100ms",)  # The default delays the first scrape.

    def send_load_and_get_query_time():
        """Returns a time at which both replicas were up and had rates, if there is one yet."""
        time.sleep(0.25)  # Half of the scrape interval.
        for replica in replicas:
            replica.json(model="bert", texts=["ferry " * 600, "a"], truncation=True)
            assert replica.post("/v1/encode", model="unknown", texts="a").status_code == 404
        with suppress(httpx.ConnectError):
            if client.get("/-/ready").is_success:
                query_time = time.time() - 1  # Later samples may not be stored yet.
                rates = 'rate(tokenport_requests_total{status="404"}[1m]) > 0'
                series = run_query(client, f"{rates} and on (instance) up == 1", query_time)
                return len(series) == 2 and query_time
        return None

    with (
        run_process(program, *flags, f"--web.listen-address={address}", "--log.level=warn"),
        httpx.Client(base_url=f"http://{address}", trust_env=False) as client,
    ):
        query_time = wait_until(send_load_and_get_query_time, timeout_seconds=60)
        yield partial(run_query, client, query_time=query_time)


def test_alerts_pass_promtool_checks_and_unit_tests():
    promtool, tests_file = require_program("promtool"), ROOT / "tests/shipping/alert_tests.yaml"
    subprocess.run([promtool, "check", "rules", "--lint-fatal", ALERTS_FILE], check=True)
    subprocess.run([promtool, "test", "rules", tests_file], check=True)
    for file in (tests_file, ROOT / "docs/deployment.md"):
        assert set(re.findall(r"Tokenport[A-Z]\w+", file.read_text())) == set(ALERT_QUERIES)


def test_build_info_has_version_and_fingerprint_of_each_model(replicas):
    cards = replicas[1].client.get("/v1/models").json()["data"]
    assert len(cards) == replicas[1].read_metric("build_info") == 2
    for card in cards:
        labels = {"version": __version__, "model": card["id"], "fingerprint": card["fingerprint"]}
        assert replicas[1].read_metric("build_info", **labels) == 1


def test_token_histogram_counts_successful_requests(replicas):
    read_metric = partial(replicas[1].read_metric, model="extra", device="cpu")
    for token_count in (0, 8, 9, 33):
        replicas[1].json(
            "/v1/count", model="extra", texts="a " * token_count, add_special_tokens=False
        )
    assert replicas[1].post("/v1/count", model="extra", texts=5).status_code == 422
    bounds = "8.0", "32.0", "128.0", "+Inf"
    assert [read_metric("request_tokens_bucket", le=bound) for bound in bounds] == [2, 3, 4, 4]
    assert (read_metric("request_tokens_count"), read_metric("request_tokens_sum")) == (4, 50)


def test_every_dashboard_query_returns_data(query):
    variables = {"__rate_interval": "1m"}
    for variable in DASHBOARD["templating"]["list"][1:]:
        assert query(re.match(r"label_values\((\w+),", variable["query"])[1])
        variables[variable["name"]] = variable["allValue"]
    for panel in DASHBOARD["panels"]:
        for target in panel["targets"]:
            series = query(re.sub(r"\$(\w+)", lambda match: variables[match[1]], target["expr"]))
            assert any(math.isfinite(float(each["value"][1])) for each in series), target
            legend_labels = set(re.findall(r"{{(\w+)}}", target.get("legendFormat", "")))
            assert all(legend_labels <= each["metric"].keys() for each in series), target


def test_only_drift_alerts_match_drifted_replicas(query):
    models = {
        name: [each["metric"].get("model") for each in series]
        for name, expression in ALERT_QUERIES.items()
        if (series := query(expression))
    }
    models.pop("TokenportSlowRequests", None)  # It depends on the test machine's load.
    assert models == {"TokenportFingerprintDrift": ["bert"], "TokenportModelMissing": ["extra"]}


def test_alerts_use_only_exported_metrics_and_labels(query):
    """A misspelled name is valid PromQL, and its alert would never fire."""
    for expression in ALERT_QUERIES.values():
        names = re.findall(r"\b(?:tokenport_\w+|up\b)", expression)
        series_lists = [query(name) for name in names]
        assert series_lists and all(series_lists), expression
        groups = re.findall(r"(?:by|on) \((.*?)\)", expression)
        labels = re.findall(r'(\w+)=~?"', expression) + re.findall(r"\w+", " ".join(groups))
        assert set(labels) <= {"namespace", *series_lists[0][0]["metric"]}, expression


@pytest.mark.parametrize("variant", ["base", "gpu"])
def test_service_monitor_selects_the_service(variant, tmp_path):
    kustomize = require_program("kustomize")
    directory = shutil.copytree(ROOT / "deploy/kubernetes", tmp_path / "kubernetes") / variant
    command = [kustomize, "edit", "add", "component", "../components/service-monitor"]
    subprocess.run(command, cwd=directory, check=True)
    output = subprocess.check_output([kustomize, "build", directory], text=True)
    resources = {resource["kind"]: resource for resource in yaml.safe_load_all(output)}
    monitor, service = resources["ServiceMonitor"]["spec"], resources["Service"]
    assert monitor["selector"]["matchLabels"].items() <= service["metadata"]["labels"].items()
    assert service["metadata"]["labels"][monitor["jobLabel"]] == "tokenport"
    assert monitor["endpoints"][0]["port"] == service["spec"]["ports"][0]["name"]
    assert "prometheus.io" not in output
