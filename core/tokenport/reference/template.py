"""Derives a model's template by applying its post-processor to one-token texts."""

import numpy as np

from tokenport.errors import InvalidRequestError
from tokenport.jit import I32
from tokenport.kernels.rows import FIRST_TEXT, SECOND_TEXT
from tokenport.reference.components import build_reference_tokenizer, convert_errors
from tokenport.reference.tokenizer import Reference


class TemplateProbe:
    def __init__(self, reference: Reference) -> None:
        post_processor = reference.pipeline_config["post_processor"]
        self._probe = build_reference_tokenizer(post_processor=post_processor)

    def build_template(self, is_pair: bool, add_special_tokens: bool) -> I32:
        """Flat (source, type id) pairs. A source is a token id, `FIRST_TEXT` or `SECOND_TEXT`."""
        texts = "a", "b" if is_pair else None
        with convert_errors(lambda e: InvalidRequestError(f"the model's template fails: {e}")):
            row = self._probe.encode(*texts, add_special_tokens=add_special_tokens)
        items = zip(row.ids, row.special_tokens_mask, strict=True)
        sources = [n if is_special else (FIRST_TEXT, SECOND_TEXT)[n] for n, is_special in items]
        return np.array([sources, row.type_ids], np.int32).T.ravel()
