"""vLLM's `--tokenizer-mode tokenport`. vLLM calls `register` in each of its processes."""

from pathlib import Path
from typing import Any

MODE = "tokenport"


def register() -> None:
    from vllm.renderers.registry import RENDERER_REGISTRY
    from vllm.tokenizers import TokenizerRegistry

    if MODE not in TokenizerRegistry.tokenizers:
        TokenizerRegistry.register(MODE, __name__, AcceleratedTokenizer.__name__)
        RENDERER_REGISTRY.register(MODE, *RENDERER_REGISTRY.renderers["hf"])


class AcceleratedTokenizer:
    @classmethod
    def from_pretrained(cls, name: str | Path, *args: Any, **options: Any) -> Any:
        """What `--tokenizer-mode hf` loads, accelerated."""
        from vllm.tokenizers import get_tokenizer

        from tokenport.integrations.transformers.accelerated import accelerate_in_place

        return accelerate_in_place(get_tokenizer(name, *args, tokenizer_mode="hf", **options), {})
