"""`tokenport serve` with the fake device, which `auto` always prefers.

It logs each request to the device, and the number of requests in each launch. The device stalls
while the file named by FAKE_DEVICE_PAUSE_FILE exists.
It cannot be opened while a file `failure` is in the same directory.
"""

import logging
import os
import socket
import time
from functools import cache
from pathlib import Path

from tests.gpu.fake_device import FakeDevice
from tokenport.engines import calibration, router
from tokenport.engines.costs import Cost
from tokenport.engines.gpu import discovery, launches
from tokenport_service.cli import main

start_launch, send_descriptors = launches._start_launch, socket.send_fds


def send_and_log(connection, buffers, descriptors, *arguments):
    result = send_descriptors(connection, buffers, descriptors, *arguments)
    if connection.getpeername():  # The supervisor's channels have no name.
        logging.getLogger("tokenport").info("request sent")
    return result


def log_and_start_launch(program, launch, *arguments):
    logging.getLogger("tokenport").info("launch of %d requests", len(launch.slices))
    while Path(os.environ["FAKE_DEVICE_PAUSE_FILE"]).exists():
        time.sleep(0.01)
    start_launch(program, launch, *arguments)


@cache
def open_device(budget_bytes):
    if Path(os.environ["FAKE_DEVICE_PAUSE_FILE"]).with_name("failure").exists():
        raise MemoryError
    return FakeDevice(budget_bytes)


if __name__ == "__main__":
    discovery.check_installed = lambda: None
    discovery.open_device = open_device
    calibration.measure_costs = lambda *_: {"cpu": Cost(1, 1), "gpu": Cost(0, 0)}
    launches._start_launch = log_and_start_launch
    router._BACKOFF_SECONDS = 0
    socket.send_fds = send_and_log
    main()
