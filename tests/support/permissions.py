"""Makes file modes apply to the test process, also when it runs as root."""

import ctypes
import os
from contextlib import contextmanager

_CAPABILITY_VERSION_3 = 0x20080522
_DAC_OVERRIDE, _DAC_READ_SEARCH = 1 << 1, 1 << 2


@contextmanager
def _drop_root_file_access():
    """Clears the calling thread's effective capabilities that bypass file modes."""
    if os.geteuid() != 0:
        yield
        return
    libc = ctypes.CDLL(None)
    header, capabilities = (ctypes.c_uint32 * 2)(_CAPABILITY_VERSION_3, 0), (ctypes.c_uint32 * 6)()
    assert libc.capget(header, capabilities) == 0
    effective = capabilities[0]
    capabilities[0] &= ~(_DAC_OVERRIDE | _DAC_READ_SEARCH)
    assert libc.capset(header, capabilities) == 0
    try:
        yield
    finally:
        capabilities[0] = effective
        assert libc.capset(header, capabilities) == 0


@contextmanager
def deny_access(path, mode=0):
    """Sets the mode of `path` for the duration of the block."""
    original_mode = path.stat().st_mode
    path.chmod(mode)
    try:
        with _drop_root_file_access():
            yield
    finally:
        path.chmod(original_mode)
