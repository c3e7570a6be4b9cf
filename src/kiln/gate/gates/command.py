"""Gate 6: the user's own command. Its wall time is never judged: an agent's work differs from run to run."""

from kiln.formats.secrets import api_key
from kiln.formats.server_log import Check
from kiln.gate.evidence import Evidence
from kiln.gate.judge.outcome import Outcome
from kiln.gate.run.launchers.commands import side_variables
from kiln.gate.run.steps import Run, Step, Task

NAME = "command"
_STEP = f"{NAME}/candidate"


def steps(evidence: Evidence) -> list[str]:
    return [_STEP]


def collect(run: Run) -> None:
    run.do(Task(_STEP, run.candidate, _run, private=True))


def _run(step: Step) -> None:
    env = side_variables(step.side) | {
        "KILN_MODEL": step.model["id"],
        "OPENAI_BASE_URL": f"{step.api.url}/v1",
        "OPENAI_API_KEY": api_key() or "EMPTY",  # OpenAI's clients refuse to start without one
    }
    finished = step.launcher.shell.run(
        step.plan.command.run, env=env, timeout=step.plan.command.timeout_s or None
    )
    step.folder.write_text("output.log", finished.output)
    step.folder.write_json("exit.json", {"status": finished.status})


def judge(evidence: Evidence) -> Outcome:
    status = (evidence / _STEP).json("exit.json")["status"]
    detail = "none, as it was stopped at command.timeout_s" if status is None else str(status)
    hint = "" if status == 0 else f"; see {_STEP}/output.log"
    return Outcome.of(NAME, [Check("exit status", status == 0, detail + hint)], "exit status 0")
