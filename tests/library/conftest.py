import os

import pytest


@pytest.fixture
def many_cores(monkeypatch):
    """Lets a call use up to 16 threads, whatever the machine has."""
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(16)), raising=False)
