"""What may be wrong with a plan whose every value has the right type and is in its range."""

import re
from collections.abc import Iterator, Sequence
from operator import attrgetter
from urllib.parse import urlsplit

from kiln.gate.plan.model import FEWEST_STARTS, GATES, Plan, Server, at_least

_COMMAND_KEYS = {
    "docker": (),
    "podman": (),
    "commands": ("start", "stop", "identify", "logs", "restore", "traces", "job"),
    "running": ("identify", "logs", "candidate_url", "traces"),
}
_OPTIONAL = ("restore", "traces", "job")


def problems(plan: Plan) -> Iterator[str]:
    for gate in plan.gates:
        if gate not in GATES:
            yield f"unknown gate {gate!r}; the gates are {', '.join(GATES)}"
    yield from _server_problems(plan.server)
    if len(plan.arms) > 1 and plan.server.runtime == "running":
        yield 'with runtime = "running" there is one candidate, and the plan has several [[arms]]'
    startup = plan.startup
    for pattern in [*startup.expect, *startup.forbid, *startup.allow, *startup.effects.values()]:
        try:
            re.compile(pattern)
        except (re.error, RecursionError, OverflowError) as error:
            yield f"under [startup], {pattern!r} is not a regular expression: {error}"
    work = plan.fixed_work
    if len(set(work.steps)) < len(work.steps):
        yield "fixed-work.steps names a concurrency twice"
    for problem in filter(None, map(at_least(1), work.steps)):
        yield f"each of fixed-work.steps {problem}"
    if 0 < work.repetitions < 3:
        yield f"fixed-work.repetitions must be at least 3, not {work.repetitions}"
    if work.repetitions and work.starts != FEWEST_STARTS:
        yield "set fixed-work.starts or fixed-work.repetitions, not both"
    if plan.replay.traces and plan.replay.calls:
        yield "set replay.calls or replay.traces, not both"
    if plan.replay.trace_scale < 1 and not plan.replay.traces:
        yield "replay.trace_scale has no use without replay.traces = true"


def idle_keys(plan: Plan, default: Plan, gates: Sequence[str]) -> Iterator[str]:
    """What the plan sets and this run will not read. That is no error: one plan may serve several runs."""
    server, work = plan.server, plan.fixed_work
    for_containers = ["server.container", "server.model_volume", "server.gpus"]
    for_vllm = ["startup.attention_backend", "startup.moe_backend", "startup.effects"]
    # Whether they are read, why not, and the keys or tables. Every gate reads startup.allow and forbid.
    uses = [
        (not _COMMAND_KEYS[server.runtime], f'with runtime = "{server.runtime}"', for_containers),
        (server.vllm, "with server.vllm = false", [*for_vllm, "server.traces"]),
        (plan.arms, "without [[arms]]", ["screening", "server.job"]),
        (plan.screening.kernels, "with screening.kernels = false", ["screening.kernel_margin", "server.job"]),
        (work.kernel_time, "with fixed-work.kernel_time = false", ["server.traces"]),
        (work.steps, "without fixed-work.steps", ["fixed-work.step_requests_per_stream"]),
        ("startup" in gates, "without the startup gate", [*for_vllm, "startup.expect", "startup.extra_body"]),
        ("fixed-work" in gates, "without the fixed-work gate", ["agent-loop", "server.traces"]),
        # Screening and the long prompts take their sampling from there.
        (plan.arms or {"fixed-work", "long-context"} & set(gates), "without its gate", ["fixed-work"]),
        *(
            (gate in gates, "without its gate", [gate])
            for gate in GATES
            if gate not in ("startup", "fixed-work")
        ),
    ]
    idle = {key: why for read, why, keys in uses if not read for key in keys}
    for key, why in idle.items():
        value = attrgetter(key.replace("-", "_"))
        if value(plan) != value(default):
            yield f"{key if '.' in key else f'[{key}]'} has no use {why}"


def _server_problems(server: Server) -> Iterator[str]:
    if server.runtime not in _COMMAND_KEYS:
        yield f"server.runtime must be one of {', '.join(_COMMAND_KEYS)}, not {server.runtime!r}"
        return
    for key in ("start", "stop", "identify", "logs", "restore", "candidate_url", "traces", "job"):
        used, given = key in _COMMAND_KEYS[server.runtime], bool(getattr(server, key).strip())
        if given and not used:
            yield f'server.{key} has no use with runtime = "{server.runtime}"; set server.runtime'
        if used and not given and key not in _OPTIONAL:
            yield f'runtime = "{server.runtime}" needs server.{key}'
    if server.spare and (server.restore or server.container or server.runtime == "running"):
        yield "server.spare means that kiln starts both sides where production is not; it has none to restore"
    for key, url in (("url", server.url), ("candidate_url", server.candidate_url)):
        if (url or key == "url") and not _is_base_url(url):
            yield f"server.{key} must look like http://HOST:PORT, with no /v1 and no password"
    if server.url.rstrip("/") == server.candidate_url.rstrip("/"):
        yield "server.url and server.candidate_url must differ"


def _is_base_url(url: str) -> bool:
    try:
        parts = urlsplit(url)
        addressed = bool(parts.hostname) and parts.port != 0
    except ValueError:
        return False
    extras = parts.username or parts.query or parts.fragment or parts.path.rstrip("/").endswith("/v1")
    return (
        parts.scheme in ("http", "https") and addressed and not extras and bool(re.fullmatch("[!-~]+", url))
    )
