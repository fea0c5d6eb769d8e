"""An engine's workload and its measurement. Both are pickled between environments."""

from dataclasses import dataclass, field, replace
from typing import Any, Literal

Request = dict[str, Any]
Response = dict[str, Any]

WARM_UP_DIVISOR = 5  # One request in five is for warm-up.
CHECKED_BYTES = 600_000  # The reference is too slow to encode whole corpora.


@dataclass(frozen=True)
class Workload:
    """Requests hold the inputs; `options` are those of `Tokenizer.encode`."""

    name: str
    warm_up: list[Request]
    timed: list[Request]
    sizes: list[int]
    """Bytes of text in each timed request."""
    options: dict[str, Any] = field(default_factory=dict)
    route: Literal["encode", "count", "decode"] = "encode"
    json_response: bool = False

    @classmethod
    def from_requests(
        cls, name: str, sized_requests: list[tuple[Request, int]], **fields: Any
    ) -> "Workload":
        """Uses the first requests for warm-up, and times the others."""
        if len(sized_requests) < 2:
            raise SystemExit(f"The corpora hold too little text for the workload '{name}'.")
        requests, sizes = map(list, zip(*sized_requests, strict=True))
        warm_up_count = max(1, len(sized_requests) // WARM_UP_DIVISOR)
        return cls(
            name,
            requests[:warm_up_count],
            requests[warm_up_count:],
            sizes[warm_up_count:],
            **fields,
        )

    @property
    def response_type(self) -> str:
        return "application/json" if self.json_response else "application/x-safetensors"

    @property
    def checked(self) -> slice:
        """The timed requests whose responses are compared with the reference's, evenly spread."""
        return slice(0, None, max(1, sum(self.sizes) // CHECKED_BYTES))

    def select_checked(self) -> "Workload":
        """The workload for the reference: only the `checked` requests."""
        checked = self.checked
        return replace(
            self,
            warm_up=self.warm_up[checked],
            timed=self.timed[checked],
            sizes=self.sizes[checked],
        )


@dataclass(frozen=True)
class Measurement:
    """The result of one engine on one workload."""

    seconds: float
    byte_count: int
    responses: list[Response]
    """The responses to the `checked` requests."""
    peak_bytes: float = 0
    """The peak increase of resident memory during the timed requests."""

    @property
    def mb_per_second(self) -> float:
        return self.byte_count / self.seconds / 1e6
