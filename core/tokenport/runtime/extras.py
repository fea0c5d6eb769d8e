"""Optional libraries are imported when they are used."""

from collections.abc import Iterator
from contextlib import contextmanager

from tokenport.errors import MissingExtraError


@contextmanager
def require_extra(extra: str, purpose: str) -> Iterator[None]:
    """Wraps such imports. `purpose` completes "... needs", as in "Reading a GGUF file"."""
    try:
        yield
    except ModuleNotFoundError as error:
        remedy = f'in Tokenport\'s directory, run: pip install ".[{extra}]"'
        raise MissingExtraError(f"{purpose} needs {error.name}; {remedy}") from None
