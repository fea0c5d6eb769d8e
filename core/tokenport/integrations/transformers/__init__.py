"""Runs the hot calls of a `transformers` tokenizer in kernels.

Only the other modules here import `transformers`, so that this one is cheap to import.
"""

from functools import wraps
from typing import Any

from tokenport.errors import InvalidRequestError
from tokenport.options import Resources, parse_options
from tokenport.runtime.extras import require_extra


def accelerate[T](tokenizer: T, **resources: Any) -> T:
    """A copy of a `transformers` tokenizer that gives the same results, from kernels.

    `resources` are the fields of `Resources`. The device is the CPU unless they name another.
    """
    parse_options(Resources, resources)
    with require_extra("transformers", "Accelerating a tokenizer"):
        from transformers import PreTrainedTokenizerBase

        from tokenport.integrations.transformers import accelerated
    if not isinstance(tokenizer, PreTrainedTokenizerBase):
        reason = f"must be a tokenizer of transformers, not {type(tokenizer).__name__}"
        raise InvalidRequestError(reason, "tokenizer")
    return accelerated.accelerate_in_place(accelerated.copy_exactly(tokenizer), resources)


def patch_transformers(**resources: Any) -> None:
    """From now on, `AutoTokenizer.from_pretrained` gives accelerated tokenizers."""
    parse_options(Resources, resources)
    with require_extra("transformers", "Patching transformers"):
        from transformers import AutoTokenizer

        from tokenport.integrations.transformers.accelerated import accelerate_in_place
    current = AutoTokenizer.from_pretrained.__func__
    original = getattr(current, "before_tokenport", current)

    @wraps(original)
    def from_pretrained(*args: Any, **options: Any) -> Any:
        return accelerate_in_place(original(*args, **options), resources)

    vars(from_pretrained)["before_tokenport"] = original
    AutoTokenizer.from_pretrained = classmethod(from_pretrained)
