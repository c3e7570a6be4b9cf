"""The plan of a gate run. default.toml says what each key means."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Annotated, Any

from kiln.formats.launch import Launch

VERSION = 3
GATES = ("startup", "fixed-work", "accuracy", "replay", "long-context", "command")
# For a channel with no policy. The other two exist only where a site has recorded calls, or a command.
DEMANDED_BY_DEFAULT = ("startup", "fixed-work", "accuracy", "long-context")

FEWEST_STARTS = 5  # three of one side and two of the other: any fewer say nothing of the noise
LARGEST = 2_000_000  # as seconds, about the longest that the system will wait


# A key's type may carry one of these rules, which says what is wrong with a value, or returns nothing.
def at_least(least: float, most: float = LARGEST) -> Callable[[float], str]:
    def rule(value: float) -> str:
        if value < least:
            return f"must be at least {least}, not {value}"
        return f"must be at most {most:,}" if value > most else ""

    return rule


def fraction(value: float) -> str:
    return "" if 0 <= value < 1 else f"is a fraction below 1 (0.02 is 2%), not {value}"


def share(value: float) -> str:
    return "" if 0 < value <= 1 else f"must be above 0 and at most 1, not {value}"


def span(ends: list[int]) -> str:
    sound = len(ends) == 2 and 0 < ends[0] <= ends[1] <= LARGEST
    return "" if sound else f"must be [least, most], from 1 to {LARGEST:,}, not {ends}"


@dataclass(frozen=True)
class Server:
    runtime: str
    url: str
    model_volume: str
    start_timeout_s: Annotated[float, at_least(1)]
    work_timeout_s: Annotated[float, at_least(1)]
    vllm: bool
    bench: list[str]
    tokenizer: str
    hardware: str
    container: str
    gpus: Annotated[int, at_least(-1)]
    start: str
    stop: str
    identify: str
    logs: str
    restore: str
    candidate_url: str
    traces: str
    job: str
    spare: bool


@dataclass(frozen=True)
class Startup:
    attention_backend: str
    moe_backend: str
    expect: list[str]
    forbid: list[str]
    allow: list[str]
    effects: dict[str, str]
    extra_body: dict[str, Any]


@dataclass(frozen=True)
class Screening:
    spread: Annotated[float, fraction]
    finalists: Annotated[int, at_least(1)]
    kernels: bool
    kernel_margin: Annotated[float, fraction]


@dataclass(frozen=True)
class FixedWork:
    starts: Annotated[int, at_least(FEWEST_STARTS)]
    repetitions: Annotated[int, at_least(0)]
    extra_time_s: Annotated[float, at_least(0)]
    first_token_requests: Annotated[int, at_least(0)]
    kernel_time: bool
    streams: Annotated[int, at_least(1)]
    steps: list[int]
    requests_per_stream: Annotated[int, at_least(1)]
    step_requests_per_stream: Annotated[int, at_least(1)]
    input_tokens: Annotated[int, at_least(1)]
    output_tokens: Annotated[int, at_least(2)]  # TPOT starts at the second token
    temperature: Annotated[float, at_least(0)]
    top_p: Annotated[float, share]
    seed: Annotated[int, at_least(0, math.inf)]
    margin: Annotated[float, fraction]
    ttft_margin: Annotated[float, fraction]
    extra_body: dict[str, Any]


@dataclass(frozen=True)
class AgentLoop:
    agents: Annotated[int, at_least(1)]
    turns: Annotated[int, at_least(0)]
    history_tokens: Annotated[list[int], span]
    result_tokens: Annotated[list[int], span]
    output_tokens: Annotated[int, at_least(2)]


@dataclass(frozen=True)
class Accuracy:
    questions: str
    limit: Annotated[int, at_least(0)]
    streams: Annotated[int, at_least(1)]
    max_tokens: Annotated[int, at_least(1)]
    max_score_drop: Annotated[float, fraction]
    max_changed_answers: Annotated[float, fraction]
    neutral_patches: list[str]
    extra_body: dict[str, Any]


@dataclass(frozen=True)
class Replay:
    calls: str
    traces: bool
    trace_scale: Annotated[float, share]
    streams: Annotated[int, at_least(1)]


@dataclass(frozen=True)
class LongContext:
    prompts: Annotated[int, at_least(1)]
    input_tokens: Annotated[int, at_least(1)]
    output_tokens: Annotated[int, at_least(2)]


@dataclass(frozen=True)
class Command:
    run: str
    timeout_s: Annotated[float, at_least(0)]


@dataclass(frozen=True)
class Estimate:
    load_s: Annotated[float, at_least(0)]
    tokens_per_s: Annotated[float, at_least(1)]
    prompt_tokens_per_s: Annotated[float, at_least(1)]


@dataclass(frozen=True)
class Arm:
    """One of the plan's [[arms]]."""

    name: str
    image: str  # empty: the one on the command line, or else the pinned one
    launch: Launch
    weights: str  # a folder or a list, as for --weights


@dataclass(frozen=True)
class Plan:
    version: int
    gates: list[str]
    secrets: list[str]
    server: Server
    screening: Screening
    startup: Startup
    fixed_work: FixedWork
    agent_loop: AgentLoop
    accuracy: Accuracy
    replay: Replay
    long_context: LongContext
    command: Command
    estimate: Estimate
    arms: list[Arm] = field(default_factory=list)

    def chosen_gates(self, demanded: Iterable[str]) -> list[str]:
        calls = self.replay.calls or self.replay.traces
        inputs = {"accuracy": self.accuracy.questions, "replay": calls, "command": self.command.run}
        wanted = set(self.gates or [*demanded, *(gate for gate, given in inputs.items() if given)])
        return [gate for gate in GATES if gate in wanted]
