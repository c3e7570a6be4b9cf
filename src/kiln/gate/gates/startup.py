"""Gate 1: the candidate starts as its profile says, and makes one valid tool call."""

import re
from collections.abc import Collection, Iterator
from dataclasses import replace

from kiln.formats import server_log
from kiln.formats.server_log import Check
from kiln.gate.evidence import Evidence
from kiln.gate.judge.outcome import Outcome
from kiln.gate.measure.api import CHAT, Reply, json_object
from kiln.gate.plan.model import Startup
from kiln.gate.run.steps import LOG, Run, Step, Task
from kiln.gate.side import Side

NAME = "startup"
_STEP = f"{NAME}/candidate"
_CITIES = ["Lima", "Oslo", "Paris"]
TOOL = {
    "name": "get_weather",
    "description": "Get the weather in a city now.",
    "parameters": {
        "type": "object",
        "properties": {"city": {"type": "string", "enum": _CITIES}},
        "required": ["city"],
        "additionalProperties": False,
    },
}


def steps(evidence: Evidence) -> list[str]:
    return [_STEP]


def collect(run: Run) -> None:
    run.do(Task(_STEP, run.candidate, _call_tool))


def _call_tool(step: Step) -> None:
    request = {
        "model": step.model["id"],
        "messages": [{"role": "user", "content": "What is the weather in Paris?"}],
        "tools": [{"type": "function", "function": TOOL}],
        "temperature": 0,
        "max_tokens": 2048,
        **step.plan.startup.extra_body,
    }
    reply = step.api.call(CHAT, request)
    step.folder.write_json(
        "tool-call.json", {"request": request, "status": reply.status, "reply": reply.text}
    )


def judge(evidence: Evidence) -> Outcome:
    folder, plan = evidence / _STEP, evidence.plan
    log, call = "\n".join(server_log.lines(folder.text(LOG))), folder.json("tool-call.json")
    matches = evidence.step(_STEP).get("matches", [])
    if plan.server.vllm:
        checks = list(check_log(log, evidence.candidate, plan.startup, matches))
    else:
        checks = [Check("ranks, backends, graphs and switches", None, "not checked: server.vllm is false")]
    for pattern in plan.startup.expect:
        seen = server_log.seen(f"log matches {pattern}", pattern, log)
        checks.append(
            Check(seen.name, True, "a withheld line") if pattern in matches and not seen.ok else seen
        )
    if evidence.version > 1 and call["status"] == 400 and plan.server.vllm and _serves_no_tools(evidence):
        no_call = Check("tool call", None, "not checked: neither side has --enable-auto-tool-choice")
        return Outcome.of(NAME, [*checks, no_call], "started cleanly")
    checks.append(check_tool_call(Reply(call["status"], call["reply"], 0)))
    return Outcome.of(NAME, checks, "started cleanly and made a valid tool call")


def check_log(log: str, side: Side, plan: Startup, matches: Collection[str] = ()) -> Iterator[Check]:
    record = side.record or {}
    if _has_fp8_experts(log):
        effects = {key: line for key, line in plan.effects.items() if not re.search("Marlin|NVFP4", line)}
        plan = replace(plan, effects=effects, moe_backend=plan.moe_backend or "auto")
    asked = server_log.Asked(
        profile=record.get("serve", {}).get("args", []),
        site=side.launch.args,
        env=side.env,
        patches=side.patches,
        features=record.get("features", []),
        arm=record.get("arm", ""),
        effects=plan.effects,
        attention_backend=plan.attention_backend,
        moe_backend=plan.moe_backend,
        allow=plan.allow,
    )
    return server_log.check(log, asked, matches)


def _has_fp8_experts(log: str) -> bool:
    """An image for NVFP4 serves those too, with neither Marlin nor kiln's MoE kernels, and says so."""
    return "vLLM chooses the FP8 experts' backend" in log and not re.search(r" moe +\|.*\[w=nvfp4", log)


def _serves_no_tools(evidence: Evidence) -> bool:
    return all(
        side.record and not (side.serve_flags.config or side.serve_flags.get("enable-auto-tool-choice"))
        for side in (evidence.baseline, evidence.candidate)
    )


def check_tool_call(reply: Reply) -> Check:
    message = reply.message()
    match message:
        case None:
            return Check("tool call", False, reply.describe())
        case {"tool_calls": [{"function": {"name": "get_weather", "arguments": str(arguments)}}]}:
            leaked = re.search(r"</?(?:tool_call|arg_key|arg_value)>", f"{message.get('content')}{arguments}")
            if leaked:
                return Check("tool call", False, f"the parser let {leaked[0]} through to the client")
            valid = json_object(arguments) in [{"city": city} for city in _CITIES]
            return Check("tool call", valid, f"get_weather({arguments[:200]})")
    return Check("tool call", False, f"wanted one call of get_weather, and got {str(message)[:300]}")
