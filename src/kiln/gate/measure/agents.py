"""The agent loop as a part of fixed work."""

import uuid
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from kiln.deploy.waiting import ServerFailure
from kiln.errors import KilnError
from kiln.formats import schema
from kiln.formats.secrets import api_key
from kiln.gate.evidence import Folder
from kiln.gate.measure import agent_loop
from kiln.gate.measure.bench import Result
from kiln.gate.measure.metrics import Gain
from kiln.gate.plan import plan_file
from kiln.gate.plan.model import Plan
from kiln.gate.run.steps import Step
from kiln.gate.side import Side
from kiln.system.progress import say


def fitted(plan: Plan, sides: Sequence[Side]) -> Plan:
    """The production loop runs only where it is known to fit. One that the plan sizes itself must fit."""
    if not plan.agent_loop.turns:
        return plan
    needed = max(
        len(agent.history) + sum(len(turn.result) for turn in agent.turns) + agent.turns[-1].output_tokens
        for agent in _workload(plan).script()
    )
    contexts = [_context(side) for side in sides]
    if plan.agent_loop != plan_file.load(None).agent_loop:
        if short := [context for context in contexts if context and context < needed]:
            raise KilnError(
                f"[agent-loop] needs {needed:,} tokens of context, and --max-model-len is {short[0]:,}"
            )
    elif not plan.server.vllm or min(contexts) < needed:
        say(
            f"the agent loop is left out: it needs vLLM with a --max-model-len of {needed:,}, "
            "or sizes of your own under [agent-loop]"
        )
        return replace(plan, agent_loop=replace(plan.agent_loop, turns=0))
    return plan


def _context(side: Side) -> int:
    """0 where the flags leave it to the model."""
    flags = side.serve_flags
    return 0 if flags.get("max-model-len") == "auto" else max(0, flags.number("max-model-len", 0))


def _workload(plan: Plan) -> agent_loop.Workload:
    loop, work = plan.agent_loop, plan.fixed_work
    return agent_loop.Workload(
        agents=loop.agents,
        turns=loop.turns,
        min_history=loop.history_tokens[0],
        max_history=loop.history_tokens[1],
        min_result=loop.result_tokens[0],
        max_result=loop.result_tokens[1],
        output_tokens=loop.output_tokens,
        temperature=work.temperature,
        top_p=work.top_p,
        seed=work.seed,
    )


def run(step: Step, name: str) -> None:
    """Leave NAME.json, and the server's metrics from either side of the timed turns."""
    url, model, workload = step.api.url, step.model["id"], _workload(step.plan)
    options: dict[str, Any] = {
        "api_key": api_key(),
        "cache_salt": uuid.uuid4().hex,
        "timeout_s": step.plan.server.work_timeout_s,
        "extra_body": step.plan.fixed_work.extra_body,
    }
    _require_no_error(agent_loop.fill(url, model, workload, **options))
    with step.metered(name):
        played = agent_loop.run(url, model, workload, **options)
        step.folder.write_json(f"{name}.json", played)
        _require_no_error(played)


def _require_no_error(played: agent_loop.Run) -> None:
    if errors := [call["error"] for call in played["calls"] if call["error"]]:
        raise ServerFailure(f"a call of the agent loop failed: {errors[0]}")


def read(folder: Folder, name: str) -> Result:
    played = schema.typed(folder.json(f"{name}.json"), agent_loop.Run, f"{folder.path / name}.json")
    summary, calls = agent_loop.summary(played), played["calls"]
    return Result(
        seconds=played["seconds"],
        input_lens=[call["prompt_tokens"] or 0 for call in calls],
        output_lens=[call["output_tokens"] or 0 for call in calls],
        ttft_ms=summary["median_first_token_ms"] or 0,
        tpot_ms=0,  # mostly its waits for the others' prompts, which throughput and stalls count
        gain=Gain.read(folder, name),
        stall_ms=summary["median_stall_ms"],
    )
