"""Runs every engine on the same workloads, checks it against the reference, and ranks them."""

import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from bench.harness import corpora, models
from bench.harness.engines import PEERS, REFERENCE, TOKENPORT
from bench.harness.models import Model
from bench.harness.workload import Measurement, Response, Workload

Runner = Callable[[str, str, Path, list[Workload]], dict[str, Measurement]]


@dataclass(frozen=True)
class BenchSettings:
    """The parsed command line."""

    corpora: Path | None
    tokenizers: Path | None
    peers: str | None
    """The Python of the peers' environment; None to run without them."""
    only: list[str]
    rounds: int
    chart: Path | None

    def load_corpus(self, name: str) -> list[str]:
        return corpora.load_corpus(name, self.corpora)

    def find_model(self, name: str) -> Model:
        return models.find_model(name, self.tokenizers)

    def select_names(self, names: tuple[str, ...]) -> tuple[str, ...]:
        """The names that start with a word of `--only`, or all of them if none does."""
        return tuple(name for name in names if name.startswith(tuple(self.only))) or names

    def select_models(self, *names: str) -> list[Model]:
        return list(dict.fromkeys(map(self.find_model, self.select_names(names))))


@dataclass
class Comparison:
    """MB/s of each engine on one workload."""

    rates: dict[str, float] = field(default_factory=dict)
    inexact_peers: set[str] = field(default_factory=set)
    """Peers with a response that differs from the reference's. They stay in the ranking."""

    @property
    def tokenport_rate(self) -> float:
        return self.rates[TOKENPORT]

    @property
    def fastest_peer(self) -> str:
        return max(self.rates.keys() - {TOKENPORT}, key=self.rates.__getitem__)

    @property
    def peer_rate(self) -> float:
        return self.rates[self.fastest_peer]

    @property
    def ratio(self) -> float:
        return self.tokenport_rate / self.peer_rate

    @property
    def peer_label(self) -> str:
        return self.fastest_peer + (" (inexact)" if self.fastest_peer in self.inexact_peers else "")


def compare_engines(
    settings: BenchSettings,
    run: Runner,
    model: Model,
    workloads: list[Workload],
    with_peers: bool = True,
) -> dict[str, Comparison]:
    """The workloads share a process per engine and round, so they must not share text."""
    print(f"{model.name}: {', '.join(w.name for w in workloads)}", file=sys.stderr)
    expected = run(
        sys.executable, REFERENCE, model.directory, [w.select_checked() for w in workloads]
    )
    results = {
        name: Comparison({REFERENCE: measurement.mb_per_second})
        for name, measurement in expected.items()
    }
    interpreters = {TOKENPORT: sys.executable}
    if with_peers and settings.peers:
        interpreters |= dict.fromkeys(PEERS, settings.peers)

    rates: dict[tuple[str, str], list[float]] = {}
    for _ in range(settings.rounds):
        for engine, python in list(interpreters.items()):
            measurements = run(python, engine, model.directory, workloads)
            if not measurements:
                del interpreters[engine]
            for name, measurement in measurements.items():
                rates.setdefault((name, engine), []).append(measurement.mb_per_second)
                if all(map(_is_equal, measurement.responses, expected[name].responses)):
                    continue
                if engine == TOKENPORT:
                    raise SystemExit(
                        f"{TOKENPORT} differs from the reference: {model.name}, {name}."
                    )
                results[name].inexact_peers.add(engine)
    for (name, engine), measured in rates.items():
        results[name].rates[engine] = float(np.median(measured))
    return results


def _is_equal(response: Response, expected: Response) -> bool:
    return all(
        response[name] == value
        if isinstance(value, list)
        else np.array_equal(response[name], value)
        for name, value in expected.items()
    )
