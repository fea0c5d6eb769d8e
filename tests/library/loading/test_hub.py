"""Loading from a hub on loopback, with injected faults."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pytest
from huggingface_hub import constants, hf_api

from tests.support.model_directories import make_byte_level_tokenizer, make_llama_tokenizer
from tests.support.permissions import deny_access
from tokenport import LoadError
from tokenport.loading import hub
from tokenport.loading.model import load_model

NAME, FIRST, SECOND = "vendor/model", "a" * 40, "b" * 40
RESTRICTED = "Access to model vendor/model is restricted."


class HubHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        server, path = self.server, unquote(urlsplit(self.path).path)
        fault = server.file_fault if "/resolve/" in path else server.fault
        server.paths.append(path)
        if fault == "timeout":
            server.closing.wait()
        elif fault == "page":
            self.send_body(200, b"<html>Sign in to the network</html>")
        elif fault:
            code = {401: "GatedRepo", 404: "RevisionNotFound"}.get(fault, "")
            self.send_body(fault, b"", {"X-Error-Code": code, "X-Error-Message": RESTRICTED})
        elif "/resolve/" in path:
            content = server.files[path.split("/", 5)[5]].encode()
            tag = hashlib.sha1(content).hexdigest()
            self.send_body(200, content, {"X-Repo-Commit": server.commit, "ETag": f'"{tag}"'})
        elif "/tree/" in path:
            tree = [
                {"type": "file", "path": name, "size": len(content.encode()), "oid": "c" * 40}
                for name, content in server.files.items()
            ]
            self.send_body(200, json.dumps(tree).encode())
        else:
            files = [{"rfilename": name} for name in server.files]
            self.send_body(
                200, json.dumps({"id": NAME, "sha": server.commit, "siblings": files}).encode()
            )

    do_HEAD = do_GET

    def send_body(self, status, body, headers=None):
        self.send_response(status)
        for header in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(*header)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def server(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), HubHandler) as server:
        server.fault = server.file_fault = None
        server.commit, server.paths, server.closing = FIRST, [], threading.Event()
        server.files = {
            "tokenizer.json": make_llama_tokenizer().to_str(),
            "sentence_bert_config.json": '{"max_seq_length": 5}',
            "vocab.txt": "a",
            "model.safetensors": "weights",
            "text [en]/tokenizer.json": make_byte_level_tokenizer().to_str(),
            "text [en]/config.json": '{"n_positions": 7}',
        }
        url = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(constants, "ENDPOINT", url)
        files = url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", files)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(hf_api.api, "endpoint", url)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.closing.set()
        server.shutdown()


def get_downloaded_files(server):
    return {path.split("/", 5)[5] for path in server.paths if "/resolve/" in path}


def test_only_the_preferred_format_and_configs_are_downloaded_once(server):
    info = load_model(NAME).info
    assert (info.source, info.revision, info.max_length) == (NAME, FIRST, 5)
    assert info.digest == hashlib.sha256(server.files["tokenizer.json"].encode()).hexdigest()
    assert get_downloaded_files(server) == {"tokenizer.json", "sentence_bert_config.json"}
    server.paths.clear()
    assert load_model(NAME).info == info
    assert len(server.paths) == 1


def test_mistral_weights_are_detected_in_the_listing(server):
    server.files |= {"tekken.json": "{}", "params.json": "{}"}
    assert load_model(NAME).info.lacks_mistral_weights
    server.files["consolidated.safetensors"] = "weights"
    assert not load_model(NAME).info.lacks_mistral_weights
    server.fault = 500
    assert not load_model(NAME).info.lacks_mistral_weights


def test_published_vocabulary_may_be_smaller_than_the_weights(server):
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *map(str, range(90))]
    config = {"model_type": "bert", "vocab_size": 101}
    server.files = {"vocab.txt": "\n".join(tokens), "config.json": json.dumps(config)}
    assert load_model(NAME).info.vocab_size == 95


def test_subfolder_loads_at_a_revision(server):
    source = f"{NAME}/text [en]@v1"
    assert load_model(source).info.max_length == 7
    assert get_downloaded_files(server) == {"text [en]/tokenizer.json", "text [en]/config.json"}
    assert server.paths[0].endswith("/revision/v1")
    server.fault = 503
    assert load_model(source).info.vocab_size == 258


def test_error_names_the_subdirectory_that_has_a_tokenizer(server):
    del server.files["tokenizer.json"], server.files["vocab.txt"]
    with pytest.raises(LoadError, match=r"its subdirectory text \[en\] has one"):
        load_model(NAME)


@pytest.mark.parametrize("fault", ["timeout", "page", 503, 401])
def test_cached_copy_is_used_when_the_hub_fails(fault, server, monkeypatch, caplog):
    info = load_model(NAME).info
    monkeypatch.setattr(hub, "_CACHED_TIMEOUT_SECONDS", 0.2)
    server.fault = fault
    assert load_model(NAME).info == info
    assert "using the cached copy" in caplog.text


@pytest.mark.parametrize("fault", ["timeout", "page"])
def test_hub_failure_without_a_copy_is_a_one_line_error(fault, server, monkeypatch):
    monkeypatch.setattr(hub, "_UNCACHED_TIMEOUT_SECONDS", 0.2)
    server.fault = fault
    with pytest.raises(LoadError, match=r"\A.*the hub request failed.*\Z"):
        load_model(NAME)


def test_copy_that_lacks_a_config_file_is_rejected(server, tmp_path):
    load_model(NAME)
    next(tmp_path.rglob("sentence_bert_config.json")).unlink()
    server.fault = 503
    with pytest.raises(LoadError, match=r"sentence_bert_config\.json"):
        load_model(NAME)
    server.fault = None
    assert load_model(NAME).info.max_length == 5


@pytest.mark.parametrize("name", ["generation_config.json", "preprocessor_config.json"])
def test_copy_that_lacks_an_optional_file_loads_without_the_hub(server, tmp_path, name):
    server.files[name] = "{}"
    load_model(NAME)
    next(tmp_path.rglob(name)).unlink()
    server.fault = 503
    assert load_model(NAME).info.max_length == 5


@pytest.mark.parametrize("name", ["blobs", FIRST])
def test_unreadable_cached_copy_is_named(server, tmp_path, name):
    load_model(NAME)
    server.fault = 503
    expected = rf"^{tmp_path}.*/{FIRST}.*: Permission denied$"
    with deny_access(next(tmp_path.rglob(name))), pytest.raises(LoadError, match=expected):
        load_model(NAME)


def test_failed_update_leaves_the_copy_intact(server):
    load_model(NAME)
    server.commit, server.file_fault = SECOND, "page"
    server.files["sentence_bert_config.json"] = '{"max_seq_length": 6}'
    assert [load_model(NAME).info.revision for _ in range(2)] == [FIRST, FIRST]
    server.file_fault = None
    assert load_model(NAME).info.max_length == 6
    server.fault = 503
    assert load_model(NAME).info.revision == SECOND


def test_deleted_revision_is_not_loaded_from_the_cache(server):
    load_model(f"{NAME}@v1")
    server.fault = 404
    with pytest.raises(LoadError, match="Revision"):
        load_model(f"{NAME}@v1")


@pytest.mark.parametrize("status", [401, 403])
def test_error_for_a_gated_model_names_hf_token(status, server):
    server.file_fault = status
    with pytest.raises(LoadError, match=rf"\A.*{RESTRICTED}.*HF_TOKEN.*\Z"):
        load_model(NAME)
