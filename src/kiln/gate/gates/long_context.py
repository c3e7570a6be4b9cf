"""Gate 5: long prompts that share nothing, all at once, with no error and no preemption."""

from kiln.formats.server_log import Check
from kiln.gate.evidence import Evidence
from kiln.gate.gates import preemption
from kiln.gate.judge.outcome import Outcome
from kiln.gate.measure import bench
from kiln.gate.plan.model import Plan
from kiln.gate.run.steps import Run, Task

NAME = "long-context"
_STEP = f"{NAME}/candidate"
_SHORTFALL = 0.01  # random tokens are sent as text, and do not always tokenize back to as many


def steps(evidence: Evidence) -> list[str]:
    return [_STEP]


def load(plan: Plan) -> bench.Load:
    long = plan.long_context
    return bench.Load(long.prompts, long.prompts, long.input_tokens, long.output_tokens, plan.fixed_work.seed)


def collect(run: Run) -> None:
    run.do(Task(_STEP, run.candidate, lambda step: bench.run(step, NAME, load(run.plan))))


def judge(evidence: Evidence) -> Outcome:
    plan, result = evidence.plan.long_context, bench.Result.read(evidence / _STEP, NAME)
    shortest, least, cached = min(result.input_lens), min(result.output_lens), result.gain.cached_tokens
    whole = shortest >= (1 - _SHORTFALL) * plan.input_tokens and least == plan.output_tokens
    work = f"{result.requests} prompts of at least {shortest:,} tokens, {least:,} generated for each"
    checks = [Check("work done", whole, work), preemption.check(result.gain, evidence.plan.server.vllm)]
    if cached is not None:
        independent = cached <= _SHORTFALL * sum(result.input_lens)
        checks.append(Check("independent", independent, f"{cached:,.0f} tokens came from the prefix cache"))
    if (queue_ms := result.gain.queue_ms) is not None:
        checks.append(Check("mean queue time", None, f"{queue_ms / 1000:.1f} s"))
    return Outcome.of(NAME, checks, work)
