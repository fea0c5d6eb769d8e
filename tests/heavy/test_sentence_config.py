"""A model's lowercasing and prompts, as sentence-transformers applies them."""

import json

import pytest
import torch
from sentence_transformers import SentenceTransformer
from transformers import AutoTokenizer, BertConfig, BertModel

from tests.support.data import get_model_source, load_corpus
from tests.support.vocabularies import encode_with_kernels, make_sample_texts, write_files
from tokenport import Tokenizer


@pytest.mark.parametrize("model", ["bert-base-cased", "bert-base-uncased"])
def test_do_lower_case_gives_the_ids_of_sentence_transformers(tmp_path, model):
    config = BertConfig(hidden_size=4, num_attention_heads=1, num_hidden_layers=1)
    BertModel(config).save_pretrained(tmp_path)
    AutoTokenizer.from_pretrained(get_model_source(model)).save_pretrained(tmp_path)
    SentenceTransformer(str(tmp_path), device="cpu").save(str(tmp_path), create_model_card=False)
    saved_config = json.loads((tmp_path / "sentence_bert_config.json").read_text())
    write_files(tmp_path, {"sentence_bert_config.json": saved_config | {"do_lower_case": True}})
    tokenizer = SentenceTransformer(str(tmp_path), device="cpu").tokenizer
    assert tokenizer("The Tide") == tokenizer("the tide")
    expected = tokenizer(make_sample_texts())["input_ids"]
    assert encode_with_kernels(tmp_path, make_sample_texts(), add_special_tokens=True) == expected


def test_prompts_give_the_embeddings_of_sentence_transformers(tmp_path):
    prompts = {"query": "query: ", "passage": "passage: "}
    name = "sentence-transformers/all-MiniLM-L6-v2"
    saved = SentenceTransformer(name, device="cpu", prompts=prompts, default_prompt_name="query")
    saved.save(str(tmp_path), create_model_card=False)
    model, tokenizer = SentenceTransformer(str(tmp_path), device="cpu"), Tokenizer.load(tmp_path)
    texts = ["When does the ferry leave?", "", " né 世界 ", "Boats sail at noon. " * 60]
    for options in ({}, {"prompt_name": "passage"}, {"prompt": "Represent"}, {"prompt": ""}):
        batch = tokenizer.encode(texts, truncation=True, padding=True, dtype="int64", **options)
        features = {name: torch.from_numpy(batch[name]) for name in ("input_ids", "attention_mask")}
        with torch.no_grad():
            embeddings = model.eval()(features)["sentence_embedding"]
        expected = model.encode(texts, convert_to_tensor=True, **options)
        torch.testing.assert_close(embeddings, expected, atol=1e-6, rtol=0)


def test_no_chunk_exceeds_max_length_after_its_prompt():
    name, text = "intfloat/e5-small-v2", " ".join(" ".join(load_corpus("prose")).split())[:200_000]
    (chunks,) = Tokenizer.load(name, device="cpu").chunk(text.replace(".", ""), prompt="passage: ")
    rows = AutoTokenizer.from_pretrained(name)([f"passage: {c.text}" for c in chunks])["input_ids"]
    assert [chunk.count for chunk in chunks] == list(map(len, rows))
    assert max(map(len, rows)) == 512
