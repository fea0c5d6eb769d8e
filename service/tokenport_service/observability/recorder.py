"""Records each request: its id, its metrics, an access log line and a trace span."""

import itertools
import logging
import os
import time
from collections.abc import Mapping
from functools import cache
from typing import Any

from opentelemetry import propagate, trace

from tokenport_service.errors import Failure
from tokenport_service.observability.metrics import Metrics
from tokenport_service.scheduling.cost import Operation
from tokenport_service.wire.response import Response

access_logger = logging.getLogger("tokenport.access")
_MAX_ID_BYTES, _SAFE_ID_BYTES = 200, bytes(range(ord("!"), ord("~") + 1))
_id_counter = itertools.count()
_get_id_prefix = cache(lambda: os.urandom(8).hex().encode())  # Lazy, so each worker has its own.


def get_request_id(headers: Mapping[bytes, bytes]) -> bytes:
    """Returns the caller's `X-Request-ID` if it is safe in a header and a log, else a new id."""
    provided = headers.get(b"x-request-id", b"")
    if 0 < len(provided) <= _MAX_ID_BYTES and not provided.lstrip(_SAFE_ID_BYTES):
        return provided
    return b"%b-%x" % (_get_id_prefix(), next(_id_counter))


class Recorder:
    def __init__(self, metrics: Metrics, has_access_log: bool) -> None:
        self._metrics, self._has_access_log = metrics, has_access_log
        self._tracer: trace.Tracer | None = None

    def configure_tracing(self) -> None:
        if not isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider):
            self._tracer = trace.get_tracer("tokenport")

    def record_request(
        self,
        path: str,
        model_id: str,
        headers: Mapping[bytes, bytes],
        body_bytes: int,
        response: Response,
        operation: Operation[Any] | None,
        failure: Failure | None,
        seconds: float,
    ) -> None:
        """Also adds `X-Request-ID` to `response`. `operation` is None after a failure."""
        response.header_lines += b"x-request-id: %b\r\n" % (request_id := get_request_id(headers))
        status = 499 if failure and failure.status == 499 else response.status
        self._metrics.record_request(
            path, model_id, status, seconds, operation, body_bytes, response.byte_count
        )
        if not (self._has_access_log or self._tracer):
            return
        fields: dict[str, Any] = {
            "request_id": request_id.decode(),
            "model": model_id or None,
            "error": failure and failure.type,
            "tokens": operation and operation.token_count,
            "request_bytes": body_bytes,
            "reply_bytes": response.byte_count,
        }
        if self._has_access_log:
            line = {"route": path, "status": status, "milliseconds": round(seconds * 1e3, 3)}
            access_logger.info("request", extra={"fields": line | fields})
        if self._tracer:
            carrier = {k.decode("latin-1"): v.decode("latin-1") for k, v in headers.items()}
            attributes = {f"tokenport.{k}": v for k, v in fields.items() if v is not None}
            attributes |= {"http.request.method": "POST", "http.route": path}
            attributes["http.response.status_code"] = status
            parent, start_ns = propagate.extract(carrier), time.time_ns() - int(seconds * 1e9)
            span = self._tracer.start_span(
                f"POST {path}", parent, trace.SpanKind.SERVER, attributes, start_time=start_ns
            )
            if status >= 500:
                span.set_status(trace.StatusCode.ERROR)
            span.end()
