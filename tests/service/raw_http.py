"""Raw HTTP messages, for what a client library cannot send."""

import http.client
import json


def build_head(size, *lines, path="/v1/encode"):
    fields = [f"POST {path} HTTP/1.1", "Host: localhost", f"Content-Length: {size}", *lines]
    return "\r\n".join([*fields, "", ""]).encode()


def build_request(*lines, **fields):
    body = json.dumps(fields).encode()
    return build_head(len(body), *lines) + body


def read_response(connection):
    response = http.client.HTTPResponse(connection)
    response.begin()
    response.document = json.loads(response.read())
    return response


def read_until_closed(connection):
    received = bytearray()
    try:
        while chunk := connection.recv(1 << 20):
            received += chunk
    except ConnectionResetError:
        pass
    return bytes(received)
