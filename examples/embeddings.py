"""Rank sentences by likeness to a query: Tokenport makes the tensors, ONNX Runtime embeds them.

tokenport serve --model sentence-transformers/all-MiniLM-L6-v2
python examples/embeddings.py "When is the next boat?" "Cats purr." "The ferry leaves at dawn."
"""

import argparse

import numpy as np
import onnxruntime
from huggingface_hub import hf_hub_download
from tensor_client import encode

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
ONNX_EXPORT = "Xenova/all-MiniLM-L6-v2"


def embed_texts(url: str, texts: list[str]) -> np.ndarray:
    """One vector of length 1 for each text."""
    tensors = encode(url, model=MODEL, texts=texts, truncation=True, padding=True, dtype="int64")
    session = onnxruntime.InferenceSession(hf_hub_download(ONNX_EXPORT, "onnx/model.onnx"))
    # An ONNX graph has no optional inputs, and the tokens of single texts are all of type 0.
    zeros = np.zeros_like(tensors["input_ids"])
    inputs = {
        input_names.name: tensors.get(input_names.name, zeros)
        for input_names in session.get_inputs()
    }
    (states,) = session.run(["last_hidden_state"], inputs)
    pooled = (states * tensors["attention_mask"][..., None]).sum(axis=1)
    return pooled / np.linalg.norm(pooled, axis=1, keepdims=True)


def main() -> None:
    parser = argparse.ArgumentParser(description="Rank sentences by likeness to a query.")
    parser.add_argument("query")
    parser.add_argument("sentences", nargs="+")
    parser.add_argument("--url", default="http://127.0.0.1:8000")
    args = parser.parse_args()

    vectors = embed_texts(args.url, [args.query, *args.sentences])
    scores = vectors[1:] @ vectors[0]
    for index in np.argsort(-scores):
        print(f"{scores[index]:.3f}\t{args.sentences[index]}")


if __name__ == "__main__":
    main()
