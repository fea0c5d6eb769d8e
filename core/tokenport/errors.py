"""The library's exceptions. Messages name fields and indexes, and never quote a text."""


class TokenportError(Exception):
    """The base of every error that the library raises on purpose.

    An error about one field of the input prints as `field: reason`, and has both attributes.
    """

    def __init__(self, reason: str, field: str | None = None) -> None:
        super().__init__(reason, field)
        self.reason, self.field = reason, field

    def __str__(self) -> str:
        return self.reason if self.field is None else f"{self.field}: {self.reason}"


class LoadError(TokenportError):
    """A model is missing, corrupt or in an unsupported format."""


class InvalidTextError(TokenportError, ValueError):
    """A text is not Unicode: bad UTF-8, a lone surrogate, or offsets that do not fit."""


class InvalidRequestError(TokenportError, ValueError):
    """Options or inputs are of the wrong type, or contradict each other or the model."""


class LimitError(TokenportError, ValueError):
    """The input or the result would be larger than a stated limit."""


class DeviceError(TokenportError):
    """The GPU was requested explicitly, and there is none or it failed."""


class MissingExtraError(LoadError, ImportError):
    """An optional library is needed and not installed. The message has the command."""
