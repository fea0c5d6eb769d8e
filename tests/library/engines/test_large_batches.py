"""A batch that is encoded in slices, on many threads, equals one encoded as a single slice."""

import contextvars
import random
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import pytest

from tests.support.data import get_model_source
from tests.support.generators import generate_text
from tests.support.loading import load_shared_model, run_python
from tests.support.oracle import ALL_OUTPUTS, assert_batches_equal
from tokenport import (
    InvalidRequestError,
    InvalidTextError,
    LimitError,
    Texts,
    Tokenizer,
    supervisor,
    thread_limit,
)
from tokenport.batch.texts import PADDING, UnpackedTexts
from tokenport.engines.cpu import engine, rounds
from tokenport.runtime.threads import Threads

pytestmark = pytest.mark.usefixtures("many_cores")
OPTIONS = [
    {"add_special_tokens": False},
    {"add_special_tokens": False, "return_offsets_mapping": True},
    {**ALL_OUTPUTS, "offset_unit": "utf16"},
    {"max_length": 50, "padding": True, "pad_token_id": 0, "dtype": "int64"},
    {"max_length": 40, "stride": 7, "return_overflowing_tokens": True, **ALL_OUTPUTS},
]


@pytest.fixture(scope="module")
def tokenizer():
    return Tokenizer.load(get_model_source("roberta-base"), device="cpu", threads=16)


@pytest.fixture(scope="module")
def serial_tokenizer():
    return Tokenizer.load(get_model_source("roberta-base"), device="cpu", threads=1)


def make_texts(rng):
    """Short and empty texts, long ones, and one whose single word overflows a workspace."""
    texts = [generate_text(rng, ["<mask>"]) for _ in range(600)] + [""] * 50
    texts += ["x".join(texts) * 2, "".join(rng.choices("aeé漢😀", k=3000)), "ab" * 30_000]
    rng.shuffle(texts)
    return ["", *texts, ""]


@pytest.mark.bounds
@pytest.mark.parametrize("model", ["roberta-base", "t5-small", "bert-base-uncased"])
def test_tiny_slices_and_rounds_give_the_same_result(model, monkeypatch):
    tokenizer = Tokenizer.load(get_model_source(model), device="cpu", threads=5)
    texts = make_texts(random.Random(0))
    monkeypatch.setattr(engine, "MIN_PARALLEL_SIZE", 1 << 30)
    expected = [tokenizer.encode(texts, **options) for options in OPTIONS]
    counts = tokenizer.count(texts).counts
    monkeypatch.setattr(engine, "MIN_PARALLEL_SIZE", 1000)
    monkeypatch.setattr(engine, "MIN_SIZE_PER_THREAD", 1000)
    monkeypatch.setattr(rounds, "_MAX_MEAN_SLICE_SIZE", 500)
    monkeypatch.setattr(rounds, "ROUND_TOKEN_COUNT", 1 << 12)
    for inputs in (texts, Texts.from_strings(texts)):
        np.testing.assert_array_equal(tokenizer.count(inputs).counts, counts)
        for options, batch in zip(OPTIONS, expected, strict=True):
            call = tokenizer.prepare(inputs, None, options)  # `encode` could take the fast path.
            assert_batches_equal(call.encode(), batch, str(options))


def test_concurrent_callers_get_their_own_results(tokenizer, serial_tokenizer):
    def compare_results(seed):
        texts, options = make_texts(random.Random(seed)) * 5, OPTIONS[seed % len(OPTIONS)]
        assert sum(map(len, texts)) >= 12 * rounds.MIN_SIZE_PER_THREAD
        batches = [tokenizer.encode(texts, **options) for _ in range(3)]
        expected = serial_tokenizer.encode(texts, **options)
        for batch in batches:
            assert_batches_equal(batch, expected, str(options))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(compare_results, range(5)))


def test_a_result_that_outgrows_its_projected_size_keeps_all_tokens():
    tokenizer = Tokenizer.load(get_model_source("bert-base-uncased"), device="cpu", threads=2)
    batch = tokenizer.encode([" " * 1999 + "a"] * 5000 + ["b " * 1000] * 500)
    a_row, b_row = (tokenizer.encode(text)["input_ids"] for text in ("a", "b " * 1000))
    expected = np.concatenate([a_row] * 5000 + [b_row] * 500)
    np.testing.assert_array_equal(batch["input_ids"], expected)


@pytest.mark.parametrize(
    ("model", "prefix", "word", "max_bytes_per_char"),
    [("roberta-base", "", ".a", 6), ("xlm-roberta-base", "\ufdfa\ufdfa\ufdfa ", "word ", 18)],
)
def test_dense_tokens_do_not_inflate_the_projected_size(model, prefix, word, max_bytes_per_char):
    tokenizer = Tokenizer.load(get_model_source(model), device="cpu", threads=1)
    texts = [prefix * 100] * 2000 + [word * 200] * 30_000
    options = {"add_special_tokens": False, "return_attention_mask": False}
    tokenizer.encode(texts[::1000], **options)
    tracemalloc.start()
    try:
        tokenizer.encode(texts, **options)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < max_bytes_per_char * sum(map(len, texts))


def test_large_batch_without_tokens_has_empty_rows():
    tokenizer = load_shared_model("bert-base-uncased")[0]
    options = {"add_special_tokens": False, "return_offsets_mapping": True}
    batch = tokenizer.encode([" " * 1000] * 2000, **options)
    assert batch["offset_mapping"].shape == (0, 2) and not batch["row_offsets"].any()


def test_a_4_mb_call_on_16_threads_makes_under_600_python_calls(tokenizer):
    texts, events = ["The tide came in over the flats. " * 50] * 2500, []
    tokenizer.encode(texts)
    sys.setprofile(lambda frame, event, argument: events.append(event))
    try:
        tokenizer.encode(texts)
    finally:
        sys.setprofile(None)
    assert 0 < events.count("call") + events.count("c_call") < 600


def test_the_first_surrogate_is_reported(tokenizer):
    texts = ["a b " * 500] * 1000
    texts[300] = texts[900] = "a b " * 9000 + "\udfff"
    with pytest.raises(InvalidTextError, match=r"texts\[300\]"):
        tokenizer.encode(texts)
    with pytest.raises(InvalidTextError, match=r"texts\[300\]"):
        UnpackedTexts(texts, "texts").pack(Threads(16))


@pytest.mark.parametrize("method", ["encode", "count"])
def test_supervisor_cancels_a_call_between_rounds(method):
    tokenizer = Tokenizer.load(get_model_source("roberta-base"), device="cpu", threads=3)
    texts = ["a b " * 500] * 20_000
    tokenizer.encode(texts[:100])
    lookups = tokenizer.usage().memo_lookups

    def stop_once_started(byte_count):
        if tokenizer.usage().memo_lookups > lookups:
            raise LimitError("stopped")

    context = contextvars.copy_context()
    context.run(supervisor.set, stop_once_started)
    with pytest.raises(LimitError, match="stopped"):
        context.run(getattr(tokenizer, method), texts)
    assert tokenizer.usage().memo_lookups - lookups < 2_000_000


@pytest.mark.bounds
@pytest.mark.parametrize("thread_count", [1, 7])
def test_parallel_packing_writes_into_the_callers_buffer(thread_count):
    rng, buffers = random.Random(1), []

    def allocate(byte_count):
        buffers.append(np.empty(byte_count, np.uint8))
        return buffers[-1]

    for strings in ([], [""], make_texts(rng) * 3):
        texts = UnpackedTexts(strings, "texts").pack(Threads(thread_count), allocate)
        assert [texts[index] for index in range(len(texts))] == strings
        assert texts.data.base is buffers[-1] and len(buffers[-1]) == texts.size + PADDING


@pytest.mark.parametrize("word_count", [30_000, 70_000, 250_000])
def test_ids_and_offsets_hold_no_more_memory_than_their_size(tokenizer, word_count):
    options = {"add_special_tokens": False, "return_offsets_mapping": True}
    context = contextvars.Context()
    context.run(thread_limit.set, 1)
    batch = context.run(tokenizer.encode, " word" * word_count, **options)
    assert batch["input_ids"].tolist() == tokenizer.token_ids(["Ġword"]) * word_count
    assert batch["offset_mapping"][:, 1].tolist() == list(range(5, 5 * word_count + 1, 5))
    for array in (batch["input_ids"], batch["offset_mapping"]):
        assert getattr(array.base, "nbytes", 0) <= array.nbytes


def test_large_pairs_and_chunked_columns_equal_serial_results(tokenizer, serial_tokenizer):
    texts = make_texts(random.Random(2)) * 4
    expected = load_shared_model("roberta-base")[1].encode(texts[:700], texts[1:701], max_length=30)
    assert_batches_equal(tokenizer.encode(texts[:700], texts[1:701], max_length=30), expected)
    assert_batches_equal(
        tokenizer.encode(texts, texts[::-1]), serial_tokenizer.encode(texts, texts[::-1])
    )
    column = pa.chunked_array([texts[:1000], [], texts[1000:]]).slice(3)
    assert_batches_equal(tokenizer.encode(column), serial_tokenizer.encode(texts[3:]))


@pytest.mark.bounds
def test_invalid_utf8_is_located_near_the_boundary_between_two_threads():
    valid = "a😀é漢".encode() * 30_000 + b"aaaaa"
    Texts(valid + bytes(PADDING), [0, len(valid)], threads=Threads(2))
    for position in range(len(valid) // 2 - 8, len(valid) // 2 + 8):
        data = (
            valid[:position] + (b"a" if valid[position] > 127 else b"\x80") + valid[position + 1 :]
        )
        with pytest.raises(UnicodeDecodeError) as expected:
            data.decode()
        with pytest.raises(InvalidTextError, match=f"at byte {expected.value.start}$"):
            Texts(data + bytes(PADDING), [0, len(data)], threads=Threads(2))


@pytest.mark.bounds
def test_parallel_decoding_equals_that_of_lists(tokenizer):
    rng = np.random.default_rng(0)
    rows = [rng.integers(0, 50_265, length).tolist() for length in rng.integers(0, 20, 10_000)]
    long_token = tokenizer.token_ids(["=" * 64])
    rows[100:100] = [long_token * 50, rows[1] * 2, [5] * 600_000]
    offsets = np.cumsum([0, *map(len, rows)])
    batch = {"input_ids": np.concatenate(rows).astype(np.int32), "row_offsets": offsets}
    for skips_special in (True, False):
        assert tokenizer.decode(batch, skips_special) == tokenizer.decode(rows, skips_special)
    batch["input_ids"][offsets[102] - 1] = 99_999
    with pytest.raises(InvalidRequestError, match=r"ids\[101\]: 99999 is not"):
        tokenizer.decode(batch)


def test_parallel_decoding_reserves_and_releases_its_buffer(tokenizer):
    ids, sizes = np.full((1000, 500), 5, np.int32), []
    context = contextvars.copy_context()
    context.run(supervisor.set, sizes.append)
    context.run(tokenizer.decode, ids)
    assert min(sizes) <= -10 * ids.size and -min(sizes) in sizes


def test_parallel_chunking_equals_that_of_one_thread(tokenizer):
    rng = random.Random(3)
    texts = [" ".join(rng.choices(["tide", "é漢.", "\n\n", "came"], k=k)) for k in range(700)]
    context = contextvars.copy_context()
    context.run(thread_limit.set, 1)
    expected = context.run(tokenizer.chunk, texts, max_length=64, stride=8)
    assert tokenizer.chunk(texts, max_length=64, stride=8) == expected


LIFECYCLE = """
import os, signal, sys, threading, time
from tokenport import Tokenizer
from tokenport.runtime import heap

def count_workers():
    return len(os.listdir("/proc/self/task")) - threading.active_count() - library_thread_count

def encode_forever():
    while True:
        assert (tokenizer.encode(texts)["input_ids"] == expected).all()

os.sched_getaffinity = lambda pid: range(8)
texts, library_thread_count = ["a b " * 500] * 500, 0
expected = Tokenizer.load(sys.argv[1], device="cpu", threads=1).encode(texts)["input_ids"]
library_thread_count = count_workers()
for _ in range(2):
    tokenizer = Tokenizer.load(sys.argv[1], device="cpu", threads=8)
    tokenizer.encode(texts)
    print(count_workers(), flush=True)

signal.signal(signal.SIGALRM, signal.default_int_handler)
for _ in range(20):
    try:
        signal.setitimer(signal.ITIMER_REAL, 0.003)
        encode_forever()
    except KeyboardInterrupt:
        pass

threading.Thread(target=encode_forever, daemon=True).start()
time.sleep(0.05)
if os.fork() == 0:
    signal.alarm(60)
    library_thread_count, retained_count = 0, len(heap._blocks)
    is_equal = (tokenizer.encode(texts)["input_ids"] == expected).all()
    print(count_workers(), retained_count, is_equal, flush=True)
    os._exit(0)
os.wait()
"""


@pytest.mark.skipif(sys.platform != "linux", reason="counts threads in /proc")
def test_the_shared_pool_survives_interrupts_a_fork_and_exit_during_a_call():
    output = run_python("-c", LIFECYCLE, get_model_source("roberta-base"))
    assert output.split() == ["7", "7", "7", "0", "True"]
