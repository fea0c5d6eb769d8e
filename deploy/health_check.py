"""The image's health check: asks `/ready` wherever the server turns out to listen.

Flags given to `docker run` do not reach a health check, so it looks at the server's own sockets.
Those are in process 1, or the one that the argument names, or in a descendant of that.
"""

import http.client
import os
import socket
import sys
from contextlib import suppress
from pathlib import Path

import psutil

TIMEOUT_SECONDS = 5


def connect(root: psutil.Process) -> socket.socket:
    for process in (root, *root.children(recursive=True)):
        with suppress(psutil.Error):
            sockets = process.net_connections("all")
            for address in (each.laddr for each in sockets if each.status == psutil.CONN_LISTEN):
                # `::` takes IPv4 too, and many containers have no `::1`.
                host = "127.0.0.1" if address.ip in ("::", "0.0.0.0") else address.ip
                return socket.create_connection((host, address.port), TIMEOUT_SECONDS)
            for name in (each.laddr for each in sockets if each.family == socket.AF_UNIX):
                # CUDA opens abstract sockets, such as `@cuda-uvmfd-1`, which have no file.
                if (path := Path(process.cwd(), name)).is_socket():
                    connection = socket.socket(socket.AF_UNIX)
                    connection.settimeout(TIMEOUT_SECONDS)
                    os.chdir(path.parent)  # The absolute path may be too long for an address.
                    connection.connect(path.name)
                    return connection
    sys.exit("the server is not listening")


client = http.client.HTTPConnection("localhost")
client.sock = connect(psutil.Process(int(sys.argv[1]) if sys.argv[1:] else 1))
client.request("GET", "/ready")
response = client.getresponse()
print(response.read().decode())
sys.exit(response.status != 200)
