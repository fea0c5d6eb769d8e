"""The part of a tokenizer that encodes texts."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

from tokenport.batch.inputs import gather_inputs
from tokenport.batch.resolved import ResolvedOptions, resolve_options
from tokenport.engines.call import Call
from tokenport.engines.factory import build_engines
from tokenport.loading.model import Model
from tokenport.options import EncodeOptions, Resources, parse_options
from tokenport.reference.template import TemplateProbe
from tokenport.results import Batch

MIN_GPU_BYTES = 1 << 17


class Encoder:
    """A model with its engines. A `Tokenizer` owns one, and shares it with its `Chat`."""

    def __init__(self, model: Model, resources: Resources, min_gpu_bytes: int = MIN_GPU_BYTES):
        self.model, self.resources = model, resources
        self._resolver = resolver = _make_resolver(model, resources)
        self._cached_resolver = lru_cache(256, typed=True)(resolver)
        self.engines = build_engines(model.reference, resources, resolver, min_gpu_bytes)

    def prepare(self, texts: Any, text_pairs: Any, options: dict[str, Any]) -> Call:
        try:
            resolved = self._cached_resolver(text_pairs is not None, **options)
        except TypeError:  # An unhashable value is invalid too, which the uncached call reports.
            resolved = self._resolver(text_pairs is not None, **options)
        as_words, threads = resolved.options.is_split_into_words, self.engines.host.threads
        return Call(self.engines, resolved, gather_inputs(texts, text_pairs, as_words, threads))

    def encode(self, texts: list[str], options: dict[str, Any]) -> Batch:
        batch = self.engines.fast_path.encode(texts, options)
        return self.prepare(texts, None, options).encode() if batch is None else batch


def _make_resolver(model: Model, resources: Resources) -> Callable[..., ResolvedOptions]:
    """Not a method, because caching one would put the encoder in a reference cycle."""
    templates = TemplateProbe(model.reference)

    def resolve_call(is_pair: bool, /, **options: Any) -> ResolvedOptions:
        parsed = parse_options(EncodeOptions, options)
        template = templates.build_template(is_pair, parsed.add_special_tokens)
        return resolve_options(parsed, model.info, template, is_pair, resources.device)

    return resolve_call
