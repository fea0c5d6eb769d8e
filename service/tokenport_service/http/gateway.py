"""The ASGI application. `Gateway.__call__` handles every request that has text or ids.

FastAPI's middleware and parameter handling take 70 µs, more than tokenizing a short text, so it
gets only the other requests: probes, pages and metadata.
"""

import asyncio
import hmac
import re
import traceback
from collections import deque
from collections.abc import Sequence
from functools import partial
from time import monotonic

import numpy as np
from starlette.responses import RedirectResponse
from starlette.routing import compile_path
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tokenport import available_cores
from tokenport.shared_gpu import connect_gpu
from tokenport_service import errors
from tokenport_service.http import upload
from tokenport_service.http.route import Request, Route, build_error_response
from tokenport_service.http.stages import RequestStages
from tokenport_service.http.upload import Headers
from tokenport_service.models import MIN_GPU_BYTES, Models
from tokenport_service.observability.metrics import Metrics
from tokenport_service.observability.recorder import Recorder, get_request_id
from tokenport_service.scheduling.admission import MIN_SEND_BYTES_PER_SECOND, Admission, Reservation
from tokenport_service.scheduling.cost import MAX_EVENT_LOOP_COST
from tokenport_service.scheduling.pools import Pools
from tokenport_service.scheduling.worker_group import WorkerGroup
from tokenport_service.settings import Settings
from tokenport_service.wire.inflate import Inflater
from tokenport_service.wire.response import Buffer, Response
from tokenport_service.wire.safetensors import SAFETENSORS

# With more requests than this, the event loop needs its time for probes, reads and rejections.
# It then runs only stages that cost less than passing them to a thread would.
OVERLOAD_REQUEST_COUNT, MAX_OVERLOADED_LOOP_COST = 64, 4 << 10
# If more connections than this wait for the event loop, pool threads are throttled for that long.
THROTTLE_THRESHOLD, THROTTLE_SECONDS = 16, 0.1
# A response is one buffer up to MAX_JOINED_BYTES, or if the server can buffer it. Any other is sent
# as views of SEND_BYTES, and yields every SEND_SECONDS, since a fast reader never blocks `send`.
MAX_JOINED_BYTES, SEND_BYTES, SEND_SECONDS = 256 << 10, 1 << 20, 0.002
WARM_UP_REASON = "the server is warming up; retry when /ready answers 200"
DEVICE_HEADERS = {name: b"x-tokenport-device: %b\r\n" % name.encode() for name in ("cpu", "gpu")}


class Gateway:
    fallback_app: ASGIApp  # Gets the requests that match no `Route`.
    is_warm = is_draining = False

    def __init__(
        self, settings: Settings, models: Models, routes: Sequence[Route], group: WorkerGroup
    ) -> None:
        self.settings, self.models = settings, models
        self.thread_count = settings.threads or available_cores()
        self.admission = Admission(settings.max_queue_bytes, group)
        self.metrics = Metrics([route.path for route in routes], models, self.admission)
        self.recorder = Recorder(self.metrics, settings.access_log)
        self._allocate_for_gpu: upload.Allocator | None = None
        # Building a reservation's context takes a twentieth of a short request's time.
        self._spare_reservations: deque[Reservation] = deque(maxlen=1)
        self._keys = [key.encode() for key in settings.api_key]
        self._routes = {route.path: route for route in routes if "{" not in route.path}
        self._patterns = {re.compile(compile_path(r.path)[0].pattern, re.DOTALL): r for r in routes}

    @property
    def is_ready(self) -> bool:
        return self.is_warm and not self.is_draining

    def warm_up(self) -> None:
        settings, group, max_bytes = self.settings, self.admission.group, self.settings.max_memory
        if group.directory:  # Another process owns the GPU, and reads bodies from shared memory.
            idle_bytes = min((max_bytes or 0) // 8 // group.worker_count, settings.gpu_memory // 4)
            tokenizers = self.models.get_tokenizers()
            self._allocate_for_gpu = connect_gpu(tokenizers, group.directory, idle_bytes)
        for model in self.models:
            model.warm_up()
        self.admission.set_memory_limit(max_bytes or 0)
        self._pools = Pools(self.admission, settings.max_cpu_seconds, self.models.has_gpu())
        self.is_warm = True

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.fallback_app(scope, receive, send)
        try:
            server: upload.ServerExtension = scope["extensions"][upload.EXTENSION_NAME]
        except (KeyError, TypeError):
            server = upload.ServerExtension(scope["headers"])
        start, admission, headers = monotonic(), self.admission, server.headers
        request = Request(self.settings, self.models, headers, scope["query_string"])
        if (route := self._routes.get(scope["path"]) or self._match_route(scope, request)) is None:
            await server.ensure_task()
            return await self._fall_back(scope, receive, send, headers)
        spares, operation, failure = self._spare_reservations, None, None
        reservation = spares.pop() if spares else Reservation(admission)
        if (waiting_count := server.waiting_count) > THROTTLE_THRESHOLD:
            admission.backlog_end_time = monotonic() + THROTTLE_SECONDS
        try:
            try:
                if scope["method"] != "POST":
                    raise errors.MethodNotAllowedError("this route takes POST; /docs describes it")
                if self._keys:
                    self.check_key(headers)
                if not self.is_warm:
                    raise errors.NotReadyError(WARM_UP_REASON)
                if encoding := headers.get(b"content-encoding"):
                    encoding = upload.parse_content_encoding(encoding)
                if server.is_request_complete:
                    body: Buffer = server.take_body()
                    upload.check_body_size(len(body), self.settings)
                else:
                    size = int(headers.get(b"content-length", 0))
                    reader = upload.Upload(size, reservation, self.settings)
                    body = await reader.read(server, receive, self._select_allocator(size, headers))
                request.body, inflater = body, Inflater(body, encoding) if encoding else None
                stages = RequestStages(route, request, reservation, inflater)
                is_busy = admission.request_count + waiting_count > OVERLOAD_REQUEST_COUNT
                max_cost = MAX_OVERLOADED_LOOP_COST if is_busy else MAX_EVENT_LOOP_COST
                if (response := reservation.context.run(stages.advance, max_cost)) is None:
                    reservation.enqueue(len(body))
                    await server.ensure_task()
                    # With the body read, the only message left to receive is the disconnection.
                    response = await self._pools.run_stages(stages, receive())
                size = response.byte_count
                is_joined = size <= MAX_JOINED_BYTES or server.can_buffer(size)
                if reservation.is_counted or not is_joined:
                    reservation.resize_to_response(size)
                operation = stages.job.operation
                response.header_lines += DEVICE_HEADERS[operation.device]
            except Exception as error:
                failure, is_joined = errors.to_failure(error), True
                response = build_error_response(failure, request.build_error or route.build_error)
                response.header_lines += b"allow: POST\r\n" * (failure.status == 405)
                # The traceback's frames would keep the parsed body and the job in a cycle.
                error.__traceback__ = error.__context__ = error.__cause__ = None
                reservation.release()
            self.recorder.record_request(
                route.path, request.model_id, headers, len(request.body), response, operation,
                failure, monotonic() - start,
            )  # fmt: skip
            if is_joined and server.try_send(send, response):
                return
            # While a slow client reads, only its response may stay in memory.
            request.body = body = b""
            stages = inflater = operation = None  # type: ignore[assignment]
            status, fields = response.status, response.list_headers()
            await send({"type": "http.response.start", "status": status, "headers": fields})
            if is_joined:
                await send({"type": "http.response.body", "body": b"".join(response.buffers)})
            else:
                await server.ensure_task()
                await _send_large_response(response, reservation, send)
        finally:
            if failure or reservation.is_counted or reservation.queued_bytes:
                reservation.release()
            else:  # It was in no pool and no total, so this is its only change.
                reservation.uncommitted_bytes = 0
                spares.append(reservation)

    def _match_route(self, scope: Scope, request: Request) -> Route | None:
        """For a path with a root path or parameters. Sets `request.path_params`."""
        path, root = scope["path"], self.settings.root_path or scope.get("root_path", "")
        if path.startswith(root + "/"):
            path = path.removeprefix(root)
        for pattern, route in self._patterns.items():
            if match := pattern.match(path):
                request.path_params = match.groupdict()
                return route
        return None

    async def _fall_back(
        self, scope: Scope, receive: Receive, send: Send, headers: Headers
    ) -> None:
        async def send_with_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                id_header = b"x-request-id", get_request_id(headers)
                message["headers"] = [*message["headers"], id_header]
            await send(message)

        root = self.settings.root_path or scope.get("root_path", "")
        # FastAPI's own redirect would name this server's scheme and host, not the proxy's.
        app = RedirectResponse(f"{root}/") if scope["path"] == root else self.fallback_app
        await app({**scope, "root_path": root}, receive, send_with_id)

    def _select_allocator(self, size: int, headers: Headers) -> upload.Allocator:
        """Only a safetensors body stores its texts as the GPU reads them."""
        is_binary = headers.get(b"content-type", b"").startswith(SAFETENSORS)
        if is_binary and size >= MIN_GPU_BYTES and self._allocate_for_gpu:
            return self._allocate_for_gpu
        return lambda byte_count: np.empty(byte_count, np.uint8)

    def check_key(self, headers: Headers) -> None:
        if self._keys:
            scheme, _, bearer = headers.get(b"authorization", b"").partition(b" ")
            tokens = bearer.strip() * (scheme.lower() == b"bearer"), headers.get(b"x-api-key", b"")
            if not sum(hmac.compare_digest(token, key) for key in self._keys for token in tokens):
                raise errors.UnauthorizedError("send a valid key as `Authorization: Bearer KEY`")


async def _send_large_response(response: Response, reservation: Reservation, send: Send) -> None:
    """If the client reads too slowly while memory is short, admission cancels the task."""
    if task := asyncio.current_task():
        reservation.begin_transfer(partial(task.get_loop().call_soon_threadsafe, task.cancel))
    try:
        await _send_buffers(response.buffers, reservation, send)
    except asyncio.CancelledError as error:
        response.buffers = ()  # The memory must be free now, not at the next garbage collection.
        traceback.clear_frames(error.__traceback__)
        raise


async def _send_buffers(buffers: Sequence[Buffer], reservation: Reservation, send: Send) -> None:
    yield_time = monotonic() + SEND_SECONDS
    for buffer in buffers:
        for start in range(0, len(buffer), SEND_BYTES):
            view = memoryview(buffer)[start : start + SEND_BYTES]
            await send({"type": "http.response.body", "body": view, "more_body": True})
            reservation.extend_transfer_deadline(len(view), MIN_SEND_BYTES_PER_SECOND)
            if monotonic() > yield_time:
                await asyncio.sleep(0)
                yield_time = monotonic() + SEND_SECONDS
    await send({"type": "http.response.body"})
