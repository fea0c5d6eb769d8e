"""A tokenizer in a program that forks, and the release of its memory."""

import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

from tests.support.loading import make_byte_tokenizer, run_python
from tests.support.oracle import save_tokenizer
from tokenport import Tokenizer
from tokenport.runtime.forks import compile_lock, lazy_property

# The fork comes while another thread is loading a kernel.
FORK = """
import os, signal, sys, threading, time
from tokenport import Tokenizer
from tokenport.jit.disk_cache import KernelCache

tokenizer = Tokenizer.load(sys.argv[1], device="cpu")
loading, load = threading.Event(), KernelCache.load

def slow_load(cache):
    KernelCache.load = load
    loading.set()
    time.sleep(0.3)
    return load(cache)

KernelCache.load = slow_load
threading.Thread(target=tokenizer.count, args=["tide"]).start()
assert loading.wait(100)
if os.fork() == 0:
    signal.alarm(100)
    print(len(tokenizer.encode("tide")["input_ids"]), flush=True)
    os._exit(0)
print(os.wait()[1])
"""
FORK_DURING_PROPERTY = """
import os, signal, threading, time
from tokenport.runtime.forks import lazy_property

class Owner:
    @lazy_property
    def value(self):
        building.set()
        time.sleep(0.3)
        return "built"

owner, building = Owner(), threading.Event()
threading.Thread(target=lambda: owner.value).start()
assert building.wait(100)
if os.fork() == 0:
    signal.alarm(20)
    print(owner.value, flush=True)
    os._exit(0)
print(os.wait()[1])
"""


def test_fork_waits_for_a_kernel_load_in_another_thread(tmp_path):
    model = save_tokenizer(make_byte_tokenizer(), tmp_path)
    Tokenizer.load(model, device="cpu").warm_up()
    assert run_python("-c", FORK, str(model)).split() == ["4", "0"]


class SlowProperty:
    def __init__(self):
        self.started, self.may_finish, self.build_count = threading.Event(), threading.Event(), 0

    @lazy_property
    def slow(self):
        self.build_count += 1
        self.started.set()
        return self.may_finish.wait(30)

    @lazy_property
    def fast(self):
        return "built"


def test_lazy_property_is_built_once_and_blocks_only_its_own_readers():
    owner = SlowProperty()
    with ThreadPoolExecutor(3) as pool, compile_lock:
        slow_reads = [pool.submit(getattr, owner, "slow") for _ in range(2)]
        assert owner.started.wait(10)
        assert pool.submit(getattr, owner, "fast").result(10) == "built"
        owner.may_finish.set()
    assert [read.result() for read in slow_reads] == [True, True]
    assert owner.build_count == 1


def test_fork_waits_for_a_lazy_property_in_another_thread():
    assert run_python("-c", FORK_DURING_PROPERTY).split() == ["built", "0"]


# FixedLength and BPEDecoder run on the reference library.
FORK_AFTER_REFERENCE_CALL = """
import os, signal
from tokenizers import decoders, pre_tokenizers
from tests.support.loading import make_letter_tokenizer
from tokenport import Tokenizer

reference = make_letter_tokenizer()
reference.pre_tokenizer, reference.decoder = pre_tokenizers.FixedLength(1), decoders.BPEDecoder()
tokenizer = Tokenizer.load(reference, device="cpu")
assert tokenizer.fallback_reason

def encode_and_decode():
    ids = tokenizer.encode(["abc" * 100, "de"] * 100)["input_ids"].tolist()
    return ids, tokenizer.decode([ids])

expected = encode_and_decode()
if os.fork() == 0:
    signal.alarm(60)
    os._exit(encode_and_decode() != expected)
print(os.wait()[1])
"""


def test_forked_child_uses_the_reference_with_parallelism_enabled():
    assert run_python("-c", FORK_AFTER_REFERENCE_CALL, TOKENIZERS_PARALLELISM="true") == "0\n"


def test_dropped_tokenizer_is_freed_without_garbage_collection(tmp_path):
    tokenizer = Tokenizer.load(save_tokenizer(make_byte_tokenizer(), tmp_path), threads=2)
    tokenizer.warm_up()
    gc.disable()
    try:
        tokenizer.encode(["a b " * 1000] * 1000, padding=True, pad_token_id=0)
        references = [weakref.ref(value) for value in (tokenizer, tokenizer.model.reference)]
        del tokenizer
        assert [reference() for reference in references] == [None, None]
    finally:
        gc.enable()
