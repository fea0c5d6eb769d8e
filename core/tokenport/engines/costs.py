"""Predicts a call's time on each device: from start-up measurements, then from recent calls."""

from typing import NamedTuple

from tokenport.options import Device

# The fraction of time that goes into trying the device that is expected to be slower. Without such
# trials, its estimate would not follow a change of language or of load.
_TRIAL_TIME_FRACTION = 0.03
# A trial costs at least this fraction of a call, which limits trials between equal devices.
_MIN_TRIAL_COST = 0.25
# A busy GPU means concurrent calls. Those compete for cores, whereas they share a launch.
_BUSY_CPU_FACTOR = 2


class Cost(NamedTuple):
    fixed_seconds: float
    seconds_per_byte: float

    def estimate_seconds(self, byte_count: int) -> float:
        return max(self.fixed_seconds + self.seconds_per_byte * byte_count, 1e-6)


class Workload(NamedTuple):
    device: Device
    size: int
    """The bytes of text, or the characters of strings."""
    cpu_size: int
    """How many of them the CPU reads, as it stops early when it truncates."""
    category: tuple[object, ...] = ()
    """Calls of one category and about one size are expected to take equal times."""


class _History:
    def __init__(self) -> None:
        # The last two ratios of measured to predicted time. The lower one counts, as a call is
        # slow if it is the first to need a buffer or a graph.
        self.ratios = {"cpu": (1.0, 1.0), "gpu": (1.0, 1.0)}
        self.trial_seconds = 0.0


class DeviceChoice(NamedTuple):
    device: str
    history: _History
    baseline_seconds: float
    """The start-up measurements' prediction for `device`."""
    trial_baseline_seconds: float | None
    """In a trial, the time that the other device is expected to take."""

    def record_time(self, seconds: float) -> None:
        history, best_seconds = self.history, self.trial_baseline_seconds
        previous_ratio = history.ratios[self.device][1]
        history.ratios[self.device] = previous_ratio, seconds / self.baseline_seconds
        if best_seconds is None:
            history.trial_seconds += _TRIAL_TIME_FRACTION * seconds
        else:
            history.trial_seconds = min(best_seconds - seconds, 0)


class CostModel:
    def __init__(self, costs: dict[str, Cost]) -> None:
        self.costs = costs
        self._histories: dict[tuple[object, ...], _History] = {}

    def choose_device(self, workload: Workload, pending_gpu_bytes: int) -> DeviceChoice:
        """For `auto`, the device that is expected to finish first, but for an occasional trial."""
        key = workload.category, workload.size.bit_length()
        history = self._histories.get(key) or self._histories.setdefault(key, _History())
        baselines = {
            "cpu": self.costs["cpu"].estimate_seconds(workload.cpu_size),
            "gpu": self.costs["gpu"].estimate_seconds(workload.size + pending_gpu_bytes),
        }
        if workload.device != "auto":
            return DeviceChoice(workload.device, history, baselines[workload.device], None)
        seconds = {name: min(history.ratios[name]) * baselines[name] for name in baselines}
        if pending_gpu_bytes:
            seconds["cpu"] *= _BUSY_CPU_FACTOR
        best, other = ("gpu", "cpu") if seconds["gpu"] < seconds["cpu"] else ("cpu", "gpu")
        trial_cost = max(seconds[other] - seconds[best], _MIN_TRIAL_COST * seconds[best])
        if history.trial_seconds < trial_cost:
            return DeviceChoice(best, history, baselines[best], None)
        history.trial_seconds = 0
        return DeviceChoice(other, history, baselines[other], seconds[best])
