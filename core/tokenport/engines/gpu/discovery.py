"""Opens the GPU, if there is one. Until then, nothing imports CuPy."""

import ctypes
from functools import cache
from importlib.util import find_spec

from tokenport.engines.gpu.device import Device
from tokenport.errors import DeviceError
from tokenport.jit import compile_kernels

_DRIVER = "libcuda.so.1"
_NO_GPU = "no NVIDIA GPU was found"


def check_installed() -> None:
    """Does not start CUDA, which would break it in every process that the caller forks later."""
    try:
        ctypes.CDLL(_DRIVER)
    except OSError:
        raise DeviceError(_NO_GPU) from None
    if find_spec("cupy") is None:
        raise DeviceError("CuPy is not installed; install Tokenport's cuda12 or cuda13 extra")


@cache
def open_device(budget_bytes: int) -> Device:
    """All models of a process share one device, and so one budget."""
    check_installed()
    if ctypes.CDLL(_DRIVER).cuInit(0) != 0:
        raise DeviceError(_NO_GPU)
    from tokenport.engines.gpu.cuda_device import CudaDevice

    compile_kernels()
    return CudaDevice(budget_bytes)
