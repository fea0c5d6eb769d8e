"""A GPU that one process owns and others use: their protocol, the client, and the owner.

Texts and tokens pass through shared memory. The owner runs all waiting requests as one batch.
"""

import ctypes
import mmap
import os
import pickle
import selectors
import signal
import socket
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, NoReturn

import numpy as np

from tokenport.batch.slices import EncodeJob, allocate_tokens
from tokenport.batch.texts import Texts
from tokenport.engines.gpu.device import ALIGNMENT, AlignedArena, HostPool
from tokenport.engines.gpu.launches import GpuRequest
from tokenport.engines.gpu.local import LocalGpu, run_batch
from tokenport.errors import DeviceError
from tokenport.jit import I64, U8
from tokenport.kernels.buffers import Tokens, slice_tokens
from tokenport.kernels.segment import OFFSET_UNIT_MASK
from tokenport.runtime.supervision import release_memory, reserve_memory

# Files in a directory that only the server's processes can open.
_SOCKET_FILE = "gpu.socket"
_LOAD_FILE = "gpu.load"  # One int64: the bytes of text in the batch that is running.
_MAX_MESSAGE_BYTES = 1 << 12
_CLOSE_ON_EXEC = 1
_RESPONSE_TIMEOUT_SECONDS, _BATCH_TIMEOUT_SECONDS, _SWEEP_SECONDS = 10, 30, 1
_MAX_UNUSED_SECONDS = 60  # A client that was killed never marks its blocks as freed.
# A result block has capacity for `_CAPACITY_FACTOR` times the recent maximum of tokens per byte.
_CAPACITY_FACTOR, _EXTRA_TOKEN_COUNT = 1.25, 1 << 12
_INITIAL_TOKENS_PER_BYTE, _MAXIMUM_DECAY = 0.3, 0.98


class RequestMessage(NamedTuple):
    """A request. It is sent with the file descriptors of its text block and its result block.

    The response is the token count, or an error message. If the count is above `token_capacity`,
    the result is invalid.
    """

    model: str
    encode_flags: int
    with_words: bool
    counts_only: bool
    data_start: int
    data_end: int
    text_count: int
    token_capacity: int

    def get_result_bytes(self) -> int:
        token_bytes = 16 if self.encode_flags & OFFSET_UNIT_MASK else 4
        return 17 * (self.text_count + 1) + token_bytes * self.token_capacity + 6 * ALIGNMENT

    def map_result(self, block: U8) -> tuple[I64, I64, U8, Tokens]:
        """The texts' offsets, which the client writes; token starts, fallback flags and tokens."""
        allocate, count = AlignedArena(block).allocate, self.text_count
        offsets, starts = allocate(count + 1, np.int64), allocate(count + 1, np.int64)
        flags, with_offsets = allocate(count, np.uint8), (self.encode_flags & OFFSET_UNIT_MASK) != 0
        return offsets, starts, flags, allocate_tokens(allocate, self.token_capacity, with_offsets)


class SharedBlock(mmap.mmap):
    """Memory that another process can map. One more byte at its end tells it to unmap it."""

    file: BinaryIO

    @classmethod
    def create(cls, byte_count: int) -> "SharedBlock":
        # Portable builds of Python, such as uv's, have no `os.memfd_create`.
        descriptor = ctypes.CDLL(None, use_errno=True).memfd_create(b"tokenport", _CLOSE_ON_EXEC)
        if descriptor < 0:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        file = os.fdopen(descriptor, "r+b", buffering=0)
        file.truncate(byte_count + 1)
        block = cls(descriptor, 0)
        block.file = file
        return block

    def __del__(self) -> None:
        self[-1] = 1
        self.file.close()


class GpuClient:
    """The connections and shared memory of one process. `directory` is that of `serve_gpu`."""

    def __init__(self, directory: Path, max_idle_bytes: int) -> None:
        self.directory = directory
        self.host_pool = HostPool(SharedBlock.create, max_idle_bytes)
        self._idle_connections: list[socket.socket] = []

    def send_request(self, message: RequestMessage, blocks: Sequence[SharedBlock]) -> int:
        """Returns the token count. Each concurrent request has a connection of its own."""
        try:
            connection, is_new = self._idle_connections.pop(), False
        except IndexError:
            connection, is_new = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET), True
        try:
            if is_new:
                connection.settimeout(_RESPONSE_TIMEOUT_SECONDS)
                connection.connect(str(self.directory / _SOCKET_FILE))
            descriptors = [block.file.fileno() for block in blocks]
            socket.send_fds(connection, [pickle.dumps(tuple(message))], descriptors)
            if not (data := connection.recv(_MAX_MESSAGE_BYTES)):
                raise ConnectionResetError("the process that owns the GPU has ended")
        except BaseException as error:
            connection.close()
            if isinstance(error, BrokenPipeError) and not is_new:  # The owner has been replaced.
                return self.send_request(message, blocks)
            raise
        self._idle_connections.append(connection)
        if isinstance(response := pickle.loads(data), str):
            raise RuntimeError(response)
        return int(response)


class RemoteGpu:
    """As `LocalGpu`, through the owner. A failed owner is replaced, so `is_lost` is False."""

    def __init__(self, client: GpuClient, model: str, name: str) -> None:
        self._client, self._model, self.name, self.host_pool = client, model, name, client.host_pool
        self.is_lost = self.is_inherited = lambda: False
        self._load = np.memmap(client.directory / _LOAD_FILE, np.int64, "r")
        self._tokens_per_byte = _INITIAL_TOKENS_PER_BYTE

    @property
    def pending_bytes(self) -> int:
        return int(self._load.item())

    def tokenize(self, job: EncodeJob, texts: Texts) -> tuple[Tokens, I64, U8]:
        pool, data = self.host_pool, texts.data
        while (data_location := pool.find_block(data)) is None:
            reserve_memory(len(data))
            data = pool.allocate(len(data))
            data[:] = texts.data
        data_block, data_start = data_location
        capacity = int(_CAPACITY_FACTOR * self._tokens_per_byte * texts.size) + _EXTRA_TOKEN_COUNT
        program = self._model, job.encode_flags, job.with_word_ids, job.counts_only
        extent = data_start, data_start + len(data), len(texts)
        message = RequestMessage(*program, *extent, 0 if job.counts_only else capacity)
        while True:
            reserve_memory(message.get_result_bytes())
            result = pool.allocate(message.get_result_bytes())
            offsets, token_starts, fallback_flags, tokens = message.map_result(result)
            offsets[:], fallback_flags[:] = texts.offsets, 0
            result_location = pool.find_block(result)
            assert result_location
            try:
                token_count = self._client.send_request(message, (data_block, result_location[0]))
            except BaseException:
                # The owner may still access both blocks, so no other caller may get them.
                pool.discard_block(data)
                pool.discard_block(result)
                raise
            if job.counts_only or token_count <= message.token_capacity:
                break
            release_memory(len(result))
            message = message._replace(token_capacity=token_count)
        ratio = token_count / (texts.size + _EXTRA_TOKEN_COUNT)
        self._tokens_per_byte = max(ratio, _MAXIMUM_DECAY * self._tokens_per_byte)
        return slice_tokens(tokens, 0, token_count), token_starts, fallback_flags


class _ResultFullError(Exception):
    """The tokens exceed the request's `token_capacity`."""


def _reject_allocation(count: int, dtype: Any) -> NoReturn:
    raise _ResultFullError


@dataclass(slots=True)
class _Mapping:
    array: U8
    pinning: ExitStack
    last_use_time: float = 0


class GpuOwner:
    def __init__(self, gpus: Mapping[str, LocalGpu], directory: Path) -> None:
        """`gpus` has one entry or more, by model name. Clients can connect once this returns."""
        self._gpus, self._device = gpus, next(iter(gpus.values())).device
        self._device.sleeps_in_wait = True
        self._mappings: dict[int, _Mapping] = {}
        # Clients keep this file mapped when the owner is replaced.
        with (directory / _LOAD_FILE).open("a+b") as file:
            file.truncate(8)
            self._load = np.frombuffer(mmap.mmap(file.fileno(), 0), np.int64)
        self._load[0] = 0
        (directory / _SOCKET_FILE).unlink(missing_ok=True)
        self._listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._listener.bind(str(directory / _SOCKET_FILE))
        self._listener.listen(socket.SOMAXCONN)
        self._selector = selectors.DefaultSelector()
        self._selector.register(self._listener, selectors.EVENT_READ)

    def serve(self) -> NoReturn:
        """Raises `DeviceError` once the device is lost, which only a new process can recover.

        The process ends if a batch takes over `_BATCH_TIMEOUT_SECONDS`.
        """
        while True:
            signal.alarm(_BATCH_TIMEOUT_SECONDS)  # Its default action ends the process.
            self._unmap_unused_blocks()
            sweep_time = time.monotonic() + _SWEEP_SECONDS
            while time.monotonic() < sweep_time:
                self.serve_batch()

    def serve_batch(self) -> None:
        connections: dict[GpuRequest, Any] = {}
        events = self._selector.select(_SWEEP_SECONDS)
        while any(key.fileobj is self._listener for key, _ in events):
            self._selector.register(self._listener.accept()[0], selectors.EVENT_READ)
            events = self._selector.select(0)
        for key, _ in events:
            if request := self._receive_request(key.fileobj):
                connections[request] = key.fileobj
        errors = []

        def send_result(request: GpuRequest) -> None:
            if request.error and not isinstance(request.error, _ResultFullError):
                errors.append(request.error)
                _send_response(connections[request], request.error)
            else:
                _send_response(connections[request], request.token_count)

        self._load[0] = sum(request.texts.size for request in connections)
        run_batch(list(connections), send_result)
        self._load[0] = 0
        if errors and self._device.is_lost():
            raise DeviceError(f"the GPU was lost: {errors[0]}")

    def _receive_request(self, connection: Any) -> GpuRequest | None:
        data, descriptors = b"", list[int]()
        with suppress(ConnectionError):
            data, descriptors, _, _ = socket.recv_fds(connection, _MAX_MESSAGE_BYTES, 2)
        if not data:
            self._selector.unregister(connection)
            connection.close()
            return None
        try:
            message = RequestMessage(*pickle.loads(data))
            data_block, result_block = map(self._map_block, descriptors)
            offsets, starts, flags, tokens = message.map_result(result_block)
            with_words = message.with_words
            program = self._gpus[message.model].get_program(message.encode_flags, with_words)
            texts = Texts.from_unchecked(data_block[message.data_start : message.data_end], offsets)
            allocate = None if message.counts_only else _reject_allocation
            return GpuRequest(program, texts, starts, flags, allocate, with_words, tokens=tokens)
        except Exception as error:
            _send_response(connection, error)
            if self._device.is_lost():
                raise DeviceError(f"the GPU was lost: {error}") from error
            return None
        finally:
            for descriptor in descriptors:
                os.close(descriptor)

    def _map_block(self, descriptor: int) -> U8:
        """Maps and pins a client's block once. Its inode stays unique while it is mapped."""
        inode = os.fstat(descriptor).st_ino
        if inode not in self._mappings:
            self._unmap_unused_blocks()
            array, pinning = np.frombuffer(mmap.mmap(descriptor, 0), np.uint8), ExitStack()
            pinning.enter_context(self._device.pin_memory(array))
            self._mappings[inode] = _Mapping(array, pinning)
        self._mappings[inode].last_use_time = time.monotonic()
        return self._mappings[inode].array

    def _unmap_unused_blocks(self) -> None:
        oldest_time = time.monotonic() - _MAX_UNUSED_SECONDS
        for inode, mapping in list(self._mappings.items()):
            if mapping.array[-1] or mapping.last_use_time < oldest_time:
                self._mappings.pop(inode).pinning.close()


def _send_response(connection: socket.socket, result: int | Exception) -> None:
    response = result if isinstance(result, int) else f"{type(result).__name__}: {result}"[:500]
    with suppress(ConnectionError):  # The client has ended, or has timed out.
        connection.send(pickle.dumps(response))
