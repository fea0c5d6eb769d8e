"""Real files in every format, through the kernels, against each format's own library.

TOKENPORT_TEST_PEERS names a Python that has `tokenizers` 1.x and `llama-cpp-python`.
"""

import lzma
import os

import pytest
from sentencepiece import SentencePieceProcessor

from bench.formats import CASES
from tests.support.data import CORPORA, DATA_DIRECTORY, get_data_file, load_corpus
from tests.support.vocabularies import (
    encode_with_kernels,
    encode_with_reference,
    read_llama_cpp_vectors,
    write_bpe_gguf,
)
from tokenport.loading.formats.gguf.pre_tokenizers import PRE_TOKENIZERS


@pytest.mark.parametrize("name", CASES)
def test_corpus_ids_equal_those_of_the_format_library(name):
    case, batches = CASES[name], [load_corpus(name) for name in ("tricky", *CORPORA)]
    source = case.find_source(DATA_DIRECTORY / "formats")
    reference_result = source and case.run_peer(
        source, batches, os.environ.get("TOKENPORT_TEST_PEERS")
    )
    if not reference_result:
        pytest.skip(f"{case.library} or {case.path} is missing")
    texts = [text for batch in batches for text in batch]
    for text, actual_ids, expected_ids in zip(
        texts, case.run_tokenport(source, batches).rows, reference_result.rows, strict=True
    ):
        if (
            name == "t5" and actual_ids != expected_ids
        ):  # Splits whose scores are equal in 32 bits may differ.
            pieces = SentencePieceProcessor(str(source))
            scores = [sum(map(pieces.get_score, row)) for row in (actual_ids, expected_ids)]
            assert pieces.decode(actual_ids) == pieces.decode(expected_ids)
            assert scores[0] == pytest.approx(scores[1], rel=1e-6)
        # Older releases of llama.cpp leave this as text, if the file does not mark it as special.
        elif not (name == "gguf-qwen2" and "</s>" in text):
            assert actual_ids == expected_ids, text[:100]


@pytest.mark.parametrize("name", ["bert-bge", "gpt-2", "llama-spm", "qwen2", "gemma-4"])
def test_ids_equal_llama_cpp_test_vectors(name, tmp_path):
    file = get_data_file(f"gguf/ggml-vocab-{name}.gguf.inp").with_suffix("")
    texts, expected = read_llama_cpp_vectors(file)
    if not file.exists():
        archive, file = file.with_suffix(".gguf.xz"), tmp_path / file.name
        file.write_bytes(lzma.decompress(archive.read_bytes()))
    assert encode_with_kernels(file, texts) == expected


@pytest.mark.parametrize("pre", {str(steps): pre for pre, steps in PRE_TOKENIZERS.items()}.values())
def test_every_llama_cpp_pre_tokenizer_runs_in_kernels(pre, tmp_path):
    file = write_bpe_gguf(tmp_path / "m.gguf", pre=pre, unknown_token_id=0)
    texts = [text[:200] for text in load_corpus("tricky")]
    assert encode_with_kernels(file, texts) == encode_with_reference(file, texts)
