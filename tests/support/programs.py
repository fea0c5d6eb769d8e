"""External programs that tests run."""

import os
import shutil
import socket
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.service.server_process import wait_until

NGINX_CONFIG = """
daemon off; master_process off; pid nginx.pid; error_log stderr crit; events {{}}
http {{
    access_log off; client_body_temp_path .; proxy_temp_path .;
    fastcgi_temp_path .; uwsgi_temp_path .; scgi_temp_path .;
    upstream tokenport {{ {servers} keepalive 16; }}
    server {{
        listen 127.0.0.1:{port};
        proxy_http_version 1.1; proxy_set_header Connection "";
        # nginx never reads /ready, so it must retry the connections made as a port closes.
        proxy_next_upstream error timeout http_503 non_idempotent;
        location {location} {{ proxy_pass http://tokenport{upstream_path}; }}
    }}
}}
"""


def require_program(*names):
    """Returns the first of `names` that is on PATH. Otherwise skips the test, or fails it in CI."""
    if path := next(filter(None, map(shutil.which, names)), None):
        return path
    report = pytest.fail if os.environ.get("TOKENPORT_TEST_REQUIRE_PROGRAMS") else pytest.skip
    report(f"{' or '.join(names)} is not on PATH; .ci/run installs it")


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextmanager
def run_process(*command):
    """Yields the process, and kills it on exit."""
    with subprocess.Popen(command) as process:
        try:
            yield process
        finally:
            process.kill()


@contextmanager
def run_nginx(upstream_ports, location="/", upstream_path=""):
    """Yields the port of a proxy. A non-empty `upstream_path` replaces `location` in each path."""
    port = find_free_port()
    servers = "".join(f"server 127.0.0.1:{each} fail_timeout=1s;" for each in upstream_ports)
    config = NGINX_CONFIG.format(
        servers=servers, port=port, location=location, upstream_path=upstream_path
    )
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, "nginx.conf").write_text(config)
        with run_process("nginx", "-e", "stderr", "-p", directory, "-c", "nginx.conf"):
            wait_until(Path(directory, "nginx.pid").exists)
            yield port
