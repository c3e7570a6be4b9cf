"""The plan of a gate run. default.toml says what each key means."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from kiln.formats.launch import Launch

VERSION = 3
GATES = ("startup", "fixed-work", "accuracy", "replay", "long-context", "command")
# For a channel with no policy. The other two exist only where a site has recorded calls, or a command.
DEMANDED_BY_DEFAULT = ("startup", "fixed-work", "accuracy", "long-context")

FEWEST_STARTS = 5  # three of one side and two of the other: any fewer say nothing of the noise


@dataclass(frozen=True)
class Server:
    runtime: str
    url: str
    model_volume: str
    start_timeout_s: float
    work_timeout_s: float
    vllm: bool
    bench: list[str]
    tokenizer: str
    hardware: str
    container: str
    gpus: int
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
    spread: float
    finalists: int
    kernels: bool
    kernel_margin: float


@dataclass(frozen=True)
class FixedWork:
    starts: int
    repetitions: int
    extra_time_s: float
    first_token_requests: int
    kernel_time: bool
    streams: int
    steps: list[int]
    requests_per_stream: int
    step_requests_per_stream: int
    input_tokens: int
    output_tokens: int
    temperature: float
    top_p: float
    seed: int
    margin: float
    ttft_margin: float
    extra_body: dict[str, Any]


@dataclass(frozen=True)
class AgentLoop:
    agents: int
    turns: int
    history_tokens: list[int]
    result_tokens: list[int]
    output_tokens: int


@dataclass(frozen=True)
class Accuracy:
    questions: str
    limit: int
    streams: int
    max_tokens: int
    max_score_drop: float
    max_changed_answers: float
    neutral_patches: list[str]
    extra_body: dict[str, Any]


@dataclass(frozen=True)
class Replay:
    calls: str
    traces: bool
    trace_scale: float
    streams: int


@dataclass(frozen=True)
class LongContext:
    prompts: int
    input_tokens: int
    output_tokens: int


@dataclass(frozen=True)
class Command:
    run: str
    timeout_s: float


@dataclass(frozen=True)
class Estimate:
    load_s: float
    tokens_per_s: float
    prompt_tokens_per_s: float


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
        inputs = {"replay": self.replay.calls or self.replay.traces, "command": self.command.run}
        wanted = set(self.gates or [*demanded, *(gate for gate, given in inputs.items() if given)])
        return [gate for gate in GATES if gate in wanted]
