"""Runs `vllm bench serve`, and reads its result. The Python and the Rust client both work."""

import json
import re
import uuid
from dataclasses import dataclass
from statistics import median
from typing import Any, TypedDict

from kiln.deploy.waiting import ServerFailure
from kiln.errors import KilnError
from kiln.formats import schema
from kiln.formats.secrets import api_key
from kiln.gate import nesting
from kiln.gate.evidence import Folder
from kiln.gate.measure.metrics import Gain
from kiln.gate.run.shell import ending
from kiln.gate.run.steps import Step

# The load generator talks to the server under test, and to nothing else.
ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "HF_HUB_OFFLINE": "1",
    "NO_COLOR": "1",
    "no_proxy": "*",
    "NO_PROXY": "*",
}


@dataclass(frozen=True)
class Load:
    streams: int
    requests: int
    input_tokens: int
    output_tokens: int
    seed: int


def run(step: Step, name: str, load: Load) -> None:
    """Leave NAME.log, NAME.json and the server's metrics from either side in the step's folder."""
    command = [*step.launcher.bench_command(), *_arguments(step, load)]
    env = ENVIRONMENT | ({"OPENAI_API_KEY": api_key()} if api_key() else {})
    with step.metered(name):
        finished = step.launcher.shell.run(
            command, env=env, timeout=step.plan.server.work_timeout_s, pipe=True
        )
        result, printed = split_output(finished.output)
        step.folder.write_text(f"{name}.log", printed + finished.errors)
        if finished.status is None:
            raise ServerFailure(f"{name} did not finish within server.work_timeout_s")
        if result is None:
            if step.api.health() != 200:
                raise ServerFailure(f"it stopped answering during {name}")
            raise KilnError(f"the load generator gave no result; it {ending(finished)}")
        step.folder.write_json(f"{name}.json", result)
        if result.get("failed") or result["completed"] != load.requests:
            errors = result.get("errors")
            reason = next(filter(None, errors), "") if isinstance(errors, list) else ""
            reason = " ".join(str(reason).split())[-200:]
            raise ServerFailure(
                f"only {result['completed']} of {load.requests} requests of {name} succeeded: {reason}"
            )
        _checked(result, "the load generator's result")  # now, while the step can still be done again


def _arguments(step: Step, load: Load) -> list[str]:
    work, model = step.plan.fixed_work, step.model
    # Every run sends the same prompts. A new salt keeps them from hitting an earlier run's prefix cache.
    body = {"cache_salt": uuid.uuid4().hex, **work.extra_body}
    options = {
        "backend": "openai",
        "base-url": step.api.url,
        "model": model["id"],
        "tokenizer": step.launcher.tokenizer() or model.get("root") or model["id"],
        "dataset-name": "random",
        "random-input-len": load.input_tokens,
        "random-output-len": load.output_tokens,
        "num-prompts": load.requests,
        "max-concurrency": load.streams,
        "seed": load.seed,
        "temperature": work.temperature,
        "top-p": work.top_p,
        "extra-body": json.dumps(body),
        # A kept connection can be closed by the server just as it is used again, which would fail a gate.
        "header": "Connection=close",
        "ready-check-timeout-sec": 0,
        # Standard output comes back from a container, ssh or kubectl with no folder to share.
        "result-filename": "/dev/stdout",
    }
    switches = ("ignore-eos", "disable-tqdm", "save-result", "save-detailed")
    return [*(f"--{name}={value}" for name, value in options.items()), *(f"--{name}" for name in switches)]


def split_output(output: str) -> tuple[dict[str, Any] | None, str]:
    """The result, and all else that was printed. Buffering may put the result in mid-line."""
    for opening in re.finditer(r'\{\s*"', output):
        try:
            value, end = json.JSONDecoder().raw_decode(output, opening.start())
        except (ValueError, RecursionError):
            continue
        if "completed" in value and "duration" in value and not nesting.too_deep(value):
            return value, output[: opening.start()] + output[end:]
    return None, output


class _Means(TypedDict):
    duration: float
    input_lens: list[int]
    output_lens: list[int]
    mean_ttft_ms: float
    mean_tpot_ms: float


class _Raw(_Means, total=False):
    ttfts: list[float]


def _checked(raw: object, what: str) -> _Raw:
    return schema.typed(raw, _Raw, f"{what}, which should be that of `vllm bench serve`,")


@dataclass(frozen=True)
class Result:
    seconds: float
    input_lens: list[int]
    output_lens: list[int]
    ttft_ms: float
    tpot_ms: float
    gain: Gain
    median_ttft_ms: float = 0
    stall_ms: float | None = None  # the median of each request's longest wait between tokens

    @classmethod
    def read(cls, folder: Folder, name: str) -> "Result":
        raw = _checked(folder.json(f"{name}.json"), f"{folder.path / name}.json")
        each = raw.get("ttfts")
        return cls(
            raw["duration"],
            raw["input_lens"],
            raw["output_lens"],
            raw["mean_ttft_ms"],
            raw["mean_tpot_ms"],
            Gain.read(folder, name),
            1000 * median(each) if each else raw["mean_ttft_ms"],
        )

    @property
    def requests(self) -> int:
        return len(self.output_lens)

    @property
    def throughput(self) -> float:
        return sum(self.output_lens) / self.seconds

    def __add__(self, other: "Result") -> "Result":
        """The two runs as one, the second following the first."""
        share = self.requests / (self.requests + other.requests)
        return Result(
            self.seconds + other.seconds,
            self.input_lens + other.input_lens,
            self.output_lens + other.output_lens,
            self.ttft_ms * share + other.ttft_ms * (1 - share),
            self.tpot_ms * share + other.tpot_ms * (1 - share),
            self.gain + other.gain,
        )
