"""The server's child processes. They are forked, and so share its modules, kernels and tables."""

import multiprocessing
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Sequence
from multiprocessing.process import BaseProcess
from typing import Any

FORK_CONTEXT = multiprocessing.get_context("fork")
STARTUP_FAILURE = 3
STOP_SIGNALS = {signal.SIGTERM, signal.SIGINT}
if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # Under `nohup`, it stays ignored.
    STOP_SIGNALS.add(signal.SIGHUP)


def start_process(*functions: Callable[[], object]) -> BaseProcess:
    """Forks a child that calls `functions` in order."""

    def run_child(parent_pid: int) -> None:
        initialize_child(parent_pid)
        for function in functions:
            function()

    process = FORK_CONTEXT.Process(target=run_child, args=(os.getpid(),), daemon=True)
    # Python discards a signal that reaches a child before its first instruction.
    signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        process.start()
    finally:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
    return process


def initialize_child(parent_pid: int) -> None:
    """Resets the inherited signal handlers. The child gets SIGTERM when `parent_pid` has died."""

    def watch_parent() -> None:
        while os.getppid() == parent_pid:
            time.sleep(0.5)
        os.kill(os.getpid(), signal.SIGTERM)

    handle_stop_signals(signal.SIG_DFL)
    threading.Thread(target=watch_parent, daemon=True).start()
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)


def stop_processes(processes: Sequence[BaseProcess], timeout_seconds: float) -> None:
    """Sends SIGTERM, and SIGKILL to those that are left after `timeout_seconds`."""
    deadline = time.monotonic() + timeout_seconds
    for process in processes:
        process.terminate()
    for process in processes:
        process.join(max(deadline - time.monotonic(), 0))
        process.kill()


def handle_stop_signals(handler: Callable[[int, Any], object] | signal.Handlers) -> None:
    for stop_signal in STOP_SIGNALS:
        signal.signal(stop_signal, handler)


def exit_process(*_: object) -> None:
    stop_processes(multiprocessing.active_children(), 0)
    sys.exit(0)
