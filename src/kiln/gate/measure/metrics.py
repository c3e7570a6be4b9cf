"""What vLLM's Prometheus counters gained over a stretch of work."""

import re
from collections import defaultdict
from dataclasses import dataclass

from kiln.gate.evidence import Folder

_SAMPLE = re.compile(
    r"^([A-Za-z_:][\w:]*)(?:\{.*\})? +([-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d{1,2})?)(?: +-?\d+)?\s*$", re.M
)


def totals(exposition: str) -> dict[str, float]:
    """Each metric summed over its labels: one engine or several, the server is judged whole."""
    sums: dict[str, float] = defaultdict(float)
    for name, value in _SAMPLE.findall(exposition):
        sums[name] += float(value)
    return dict(sums)


@dataclass(frozen=True)
class Gain:
    """A figure is None where the server does not export it."""

    before: dict[str, float]
    after: dict[str, float]

    @classmethod
    def read(cls, folder: Folder, name: str) -> "Gain":
        return cls(totals(folder.text(f"{name}.before.prom")), totals(folder.text(f"{name}.after.prom")))

    def of(self, metric: str) -> float | None:
        name = f"vllm:{metric}"
        return self.after[name] - self.before[name] if name in self.after and name in self.before else None

    @property
    def restarted(self) -> bool:
        born = "process_start_time_seconds"
        counters = (name for name in self.before if name.startswith("vllm:") and name.endswith("_total"))
        fell = any(self.after.get(name, 0) < self.before[name] for name in counters)
        return fell or self.before.get(born) != self.after.get(born)

    @property
    def preemptions(self) -> float | None:
        return self.of("num_preemptions_total")

    @property
    def requests(self) -> float | None:
        return self.of("request_success_total")

    @property
    def cached_tokens(self) -> float | None:
        return self.of("prefix_cache_hits_total")

    @property
    def queue_ms(self) -> float | None:
        seconds = self._ratio("request_queue_time_seconds_sum", "request_queue_time_seconds_count")
        return None if seconds is None else 1000 * seconds

    @property
    def acceptance_percent(self) -> float | None:
        share = self._ratio("spec_decode_num_accepted_tokens_total", "spec_decode_num_draft_tokens_total")
        return None if share is None else 100 * share

    def _ratio(self, above: str, below: str) -> float | None:
        numerator, denominator = self.of(above), self.of(below)
        return numerator / denominator if numerator is not None and denominator else None

    def __add__(self, other: "Gain") -> "Gain":
        def add(first: dict[str, float], second: dict[str, float]) -> dict[str, float]:
            return {name: first[name] + second[name] for name in first if name in second}

        return Gain(add(self.before, other.before), add(self.after, other.after))
