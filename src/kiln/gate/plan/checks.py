"""What may be wrong with a plan whose every value has the right type."""

import re
from collections.abc import Iterator
from urllib.parse import urlsplit

from kiln.gate.plan.model import FEWEST_STARTS, GATES, Plan, Server

_COMMAND_KEYS = {
    "docker": (),
    "podman": (),
    "commands": ("start", "stop", "identify", "logs", "restore", "traces", "job"),
    "running": ("identify", "logs", "candidate_url", "traces"),
}
_LARGEST = 2_000_000  # as seconds, about the longest that the system will wait
_OPTIONAL = ("restore", "traces", "job")


def problems(plan: Plan) -> Iterator[str]:
    for gate in plan.gates:
        if gate not in GATES:
            yield f"unknown gate {gate!r}; the gates are {', '.join(GATES)}"
    yield from _server_problems(plan.server)
    yield from _range_problems(plan)
    if len(plan.arms) > 1 and plan.server.runtime == "running":
        yield 'with runtime = "running" there is one candidate, and the plan has several [[arms]]'
    startup = plan.startup
    for pattern in [*startup.expect, *startup.forbid, *startup.allow, *startup.effects.values()]:
        try:
            re.compile(pattern)
        except (re.error, RecursionError, OverflowError) as error:
            yield f"under [startup], {pattern!r} is not a regular expression: {error}"
    if len(set(plan.fixed_work.steps)) < len(plan.fixed_work.steps):
        yield "fixed-work.steps names a concurrency twice"
    if plan.fixed_work.repetitions and plan.fixed_work.starts != FEWEST_STARTS:
        yield "set fixed-work.starts or fixed-work.repetitions, not both"
    if plan.replay.traces and plan.replay.calls:
        yield "set replay.calls or replay.traces, not both"
    if not 0 < plan.replay.trace_scale <= 1:
        yield f"replay.trace_scale must be above 0 and at most 1, not {plan.replay.trace_scale:g}"
    elif plan.replay.trace_scale < 1 and not plan.replay.traces:
        yield "replay.trace_scale has no use without replay.traces = true"
    for name in ("history_tokens", "result_tokens"):
        span = getattr(plan.agent_loop, name)
        if len(span) != 2 or not 0 < span[0] <= span[1]:
            yield f"agent-loop.{name} must be [least, most], not {span}"


def idle_keys(server: Server) -> list[str]:
    """Those for containers, in a plan that runs none. Stored plans may have them, so they are no problem."""
    given = {"container": server.container, "model_volume": server.model_volume, "gpus": server.gpus >= 0}
    return [key for key, value in given.items() if value and _COMMAND_KEYS[server.runtime]]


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


def _range_problems(plan: Plan) -> Iterator[str]:
    work, accuracy, long = plan.fixed_work, plan.accuracy, plan.long_context
    at_least: dict[str, tuple[float, float]] = {
        "version": (plan.version, 1),
        "server.start_timeout_s": (plan.server.start_timeout_s, 1),
        "server.work_timeout_s": (plan.server.work_timeout_s, 1),
        "server.gpus": (plan.server.gpus, -1),
        "screening.finalists": (plan.screening.finalists, 1),
        "fixed-work.repetitions": (work.repetitions or 3, 3),
        "fixed-work.starts": (work.starts, FEWEST_STARTS),
        "fixed-work.extra_time_s": (work.extra_time_s, 0),
        "fixed-work.first_token_requests": (work.first_token_requests, 0),
        "agent-loop.agents": (plan.agent_loop.agents, 1),
        "agent-loop.turns": (plan.agent_loop.turns, 0),
        "agent-loop.output_tokens": (plan.agent_loop.output_tokens, 2),
        "estimate.load_s": (plan.estimate.load_s, 0),
        "estimate.tokens_per_s": (plan.estimate.tokens_per_s, 1),
        "estimate.prompt_tokens_per_s": (plan.estimate.prompt_tokens_per_s, 1),
        "fixed-work.streams": (work.streams, 1),
        "each of fixed-work.steps": (min(work.steps, default=1), 1),
        "fixed-work.requests_per_stream": (work.requests_per_stream, 1),
        "fixed-work.step_requests_per_stream": (work.step_requests_per_stream, 1),
        "fixed-work.input_tokens": (work.input_tokens, 1),
        "fixed-work.output_tokens": (work.output_tokens, 2),  # TPOT starts at the second token
        "fixed-work.temperature": (work.temperature, 0),
        "fixed-work.seed": (work.seed, 0),
        "accuracy.limit": (accuracy.limit, 0),
        "accuracy.streams": (accuracy.streams, 1),
        "accuracy.max_tokens": (accuracy.max_tokens, 1),
        "replay.streams": (plan.replay.streams, 1),
        "long-context.prompts": (long.prompts, 1),
        "long-context.input_tokens": (long.input_tokens, 1),
        "long-context.output_tokens": (long.output_tokens, 2),
        "command.timeout_s": (plan.command.timeout_s, 0),
    }
    for place, (value, least) in at_least.items():
        if value < least:
            yield f"{place} must be at least {least}, not {value}"
    for place, (value, _) in at_least.items():
        if value > _LARGEST and place != "fixed-work.seed":
            yield f"{place} must be at most {_LARGEST:,}"
    fractions = {
        "screening.spread": plan.screening.spread,
        "screening.kernel_margin": plan.screening.kernel_margin,
        "fixed-work.margin": work.margin,
        "fixed-work.ttft_margin": work.ttft_margin,
        "accuracy.max_score_drop": accuracy.max_score_drop,
        "accuracy.max_changed_answers": accuracy.max_changed_answers,
    }
    for place, value in fractions.items():
        if not 0 <= value < 1:
            yield f"{place} is a fraction below 1 (0.02 is 2%), not {value:g}"
    if not 0 < work.top_p <= 1:
        yield f"fixed-work.top_p must be above 0 and at most 1, not {work.top_p:g}"
