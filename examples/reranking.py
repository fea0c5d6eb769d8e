"""Rank passages as answers to a query: Tokenport makes the tensors, a cross-encoder scores them.

tokenport serve --model cross-encoder/ms-marco-MiniLM-L6-v2
python examples/reranking.py "When is the next boat?" "Cats purr." "The ferry leaves at dawn."
"""

import argparse

import numpy as np
import torch
from tensor_client import encode
from transformers import AutoModelForSequenceClassification

MODEL = "cross-encoder/ms-marco-MiniLM-L6-v2"


def score_passages(url: str, query: str, passages: list[str]) -> np.ndarray:
    queries = [query] * len(passages)
    tensors = encode(
        url, model=MODEL, texts=queries, text_pairs=passages, truncation=True, padding=True
    )
    del tensors["truncated"]  # The rest are the model's inputs.
    model = AutoModelForSequenceClassification.from_pretrained(MODEL)
    with torch.inference_mode():
        inputs = {name: torch.tensor(tensor) for name, tensor in tensors.items()}
        return model(**inputs).logits[:, 0].numpy()


def main() -> None:
    parser = argparse.ArgumentParser(description="Rank passages as answers to a query.")
    parser.add_argument("query")
    parser.add_argument("passages", nargs="+")
    parser.add_argument("--url", default="http://127.0.0.1:8000")
    args = parser.parse_args()

    scores = score_passages(args.url, args.query, args.passages)
    for index in np.argsort(-scores):
        print(f"{scores[index]:.3f}\t{args.passages[index]}")


if __name__ == "__main__":
    main()
