"""The agent loop: agents with long cached histories, each of which adds a tool's result and writes a reply.

The work is fixed by the plan alone, whatever the model writes.
"""

import json
import random
import uuid
from collections.abc import Iterator, Sequence
from dataclasses import replace
from statistics import median

from kiln.deploy.waiting import ServerFailure
from kiln.errors import KilnError
from kiln.gate.evidence import Folder
from kiln.gate.measure import stream
from kiln.gate.measure.api import COMPLETIONS, Api
from kiln.gate.measure.bench import Result
from kiln.gate.measure.metrics import Gain
from kiln.gate.plan import plan_file
from kiln.gate.plan.model import FixedWork, Plan
from kiln.gate.run.steps import Step
from kiln.gate.side import Side
from kiln.system.progress import say

SCHEMA = 1
# Ordinary tokens in the small GLM's vocabulary and in the real one.
TOKEN_IDS = range(1000, 38000)

# Each agent's requests in order: a prompt, and how many tokens to write after it.
Script = list[list[tuple[list[int], int]]]


def scripts(plan: Plan) -> tuple[Script, Script]:
    """What puts the histories in the prefix cache, and then the turns.

    Histories are spread evenly and results by ratio, since most results are short. Replies run from half to
    one and a half times `output_tokens`, or the agents would stay in step. A reply stays out of the next
    prompt, which would otherwise differ between servers. The seed picks only the results' tokens.
    """
    loop = plan.agent_loop
    order, past, draw = random.Random(0), random.Random("histories"), random.Random(plan.fixed_work.seed)
    least, most = loop.history_tokens
    histories = [
        past.choices(TOKEN_IDS, k=least + round((most - least) * share)) for share in _shares(loop.agents)
    ]
    (least, most), shares = loop.result_tokens, _shares(loop.agents * loop.turns)
    results = [round(least * (most / least) ** share) for share in shares]
    replies = [round(loop.output_tokens * (0.5 + share)) for share in shares]
    order.shuffle(results)
    order.shuffle(replies)
    prompts, turns = list(histories), []
    for number, (result, reply) in enumerate(zip(results, replies, strict=True)):
        agent = number % loop.agents
        prompts[agent] = prompts[agent] + draw.choices(TOKEN_IDS, k=result)
        turns.append((prompts[agent], reply))
    return [[(history, 1)] for history in histories], [turns[n :: loop.agents] for n in range(loop.agents)]


def _shares(count: int) -> list[float]:
    """So many even steps from 0 to 1."""
    return [step / (count - 1) for step in range(count)] if count > 1 else [0.5]


def fitted(plan: Plan, sides: Sequence[Side]) -> Plan:
    """The production loop runs only where it is known to fit. One that the plan sizes itself must fit."""
    if not plan.agent_loop.turns:
        return plan
    _, turns = scripts(plan)
    needed = max(len(prompt) + reply for *_, (prompt, reply) in turns)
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


def play(api: Api, model: str, work: FixedWork, script: Script, cache_salt: str) -> stream.Played:
    sampling = {"temperature": work.temperature, "top_p": work.top_p, "ignore_eos": True}
    settings = {"model": model, **sampling, "cache_salt": cache_salt, **work.extra_body, **stream.STREAMED}
    # Before the clock starts: encoding a long prompt would hold up the other agents' threads.
    bodies = [
        [(json.dumps(settings | {"prompt": prompt, "max_tokens": count}), count) for prompt, count in turns]
        for turns in script
    ]

    def converse(agent: int) -> Iterator[stream.Call]:
        for body, count in bodies[agent]:
            call, _ = stream.complete(api, COMPLETIONS, body.encode(), agent)
            if not call["error"] and call["output_tokens"] != count:
                call["error"] = f"asked for {count} tokens, and the server counted {call['output_tokens']}"
            yield call

    return stream.play(converse, len(script))


def run(step: Step, name: str) -> None:
    """Leave NAME.json, and the server's metrics from either side of the timed turns."""
    (histories, turns), salt = scripts(step.plan), uuid.uuid4().hex
    _require_no_error(play(step.api, step.model["id"], step.plan.fixed_work, histories, salt))
    with step.metered(name):
        played = play(step.api, step.model["id"], step.plan.fixed_work, turns, salt)
        step.folder.write_json(f"{name}.json", {"schema": SCHEMA, **played})
        _require_no_error(played)


def _require_no_error(played: stream.Played) -> None:
    if errors := [call["error"] for call in played["calls"] if call["error"]]:
        raise ServerFailure(f"a call of the agent loop failed: {errors[0]}")


def read(folder: Folder, name: str) -> Result:
    played = folder.typed(f"{name}.json", stream.Played)
    calls = played["calls"]
    firsts = [1000 * seconds for call in calls if (seconds := call["first_token_s"]) is not None]
    stalls = [1000 * seconds for call in calls if (seconds := call["longest_gap_s"]) is not None]
    return Result(
        seconds=played["seconds"],
        input_lens=[call["prompt_tokens"] or 0 for call in calls],
        output_lens=[call["output_tokens"] or 0 for call in calls],
        ttft_ms=median(firsts) if firsts else 0,
        tpot_ms=0,  # mostly its waits for the others' prompts, which throughput and stalls count
        gain=Gain.read(folder, name),
        stall_ms=median(stalls) if stalls else None,
    )
