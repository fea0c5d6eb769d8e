import sys

import pytest

from tests.service.server_process import ServerProcess

WARNING_SERVER = """
import logging, signal, warnings
from tokenport_service.observability.logs import configure_logging
from tokenport_service.settings import Settings

configure_logging(Settings())
warnings.warn("obsolete", PendingDeprecationWarning)
logging.warning("serving nothing at http://127.0.0.1:0")
signal.pause()
"""


def test_warning_in_server_fails_the_test():
    with (
        pytest.raises(AssertionError, match="PendingDeprecationWarning: obsolete"),
        ServerProcess(command=[sys.executable, "-c", WARNING_SERVER]),
    ):
        pass
