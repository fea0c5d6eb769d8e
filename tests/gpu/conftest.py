"""Most tests here run twice: on the fake device, and on a real GPU if there is one."""

from functools import cache

import pytest

from tests.gpu.fake_device import FakeDevice
from tests.support.data import get_model_source
from tokenport import DeviceError, Tokenizer
from tokenport.engines import calibration
from tokenport.engines.costs import Cost
from tokenport.engines.gpu import discovery

_open_cuda = discovery.open_device
_open_fake_device = cache(FakeDevice)
# Opening a tokenizer's GPU compares megabytes of results, so tests share the common models.
_SHARED_MODELS = ("bert-base-uncased", "gpt2", "roberta-base", "t5-small")
_tokenizers = {}


@pytest.fixture
def cuda():
    try:
        return _open_cuda(1 << 30)
    except DeviceError as error:
        pytest.skip(str(error))


@pytest.fixture
def fake_device(monkeypatch):
    monkeypatch.setattr(discovery, "check_installed", lambda: None)
    monkeypatch.setattr(discovery, "open_device", _open_fake_device)


@pytest.fixture(params=["fake_device", "cuda"])
def load(request, monkeypatch):
    """Loads a tokenizer whose calls all go to the device, so it need not be timed."""
    request.getfixturevalue(request.param)
    costs = {"cpu": Cost(0, 0), "gpu": Cost(0, 0)}
    monkeypatch.setattr(calibration, "measure_costs", lambda *_: costs)

    def load_tokenizer(source, gpu_memory=1 << 27):
        if (key := (request.param, source, gpu_memory)) in _tokenizers:
            return _tokenizers[key]
        tokenizer = Tokenizer.load(source, device="gpu", gpu_memory=gpu_memory, memo_bytes=1 << 20)
        if source in map(get_model_source, _SHARED_MODELS):
            _tokenizers[key] = tokenizer
        return tokenizer

    return load_tokenizer
