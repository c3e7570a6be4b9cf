"""Gate 3: greedy answers to the user's questions, against the baseline's and against the truth.

vLLM's greedy output depends on what else is in the batch, so the baseline answers twice. What it
changes between its own two runs is noise, and the candidate is charged only with the excess.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path
from typing import Any

from kiln.deploy.waiting import ServerFailure
from kiln.errors import KilnError
from kiln.formats.server_log import Check
from kiln.gate.evidence import Evidence
from kiln.gate.judge.outcome import Outcome
from kiln.gate.measure.api import CHAT, in_streams
from kiln.gate.plan.json_lines import read_json_lines
from kiln.gate.plan.model import Accuracy
from kiln.gate.run.steps import Run, Step, Task
from kiln.gate.side import BASELINE, CANDIDATE, numeric_differences

NAME = "accuracy"
_STEPS = [f"{NAME}/{name}" for name in (BASELINE, f"{BASELINE}-again", CANDIDATE)]
_ANSWERS = "answers.json"
_NUMBER = r"(?:(?<![\w)])-)?(?:(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)"
_MOST_DIGITS = 10_000  # a model that repeats a digit for ever would overflow a Decimal
_INSTRUCTION = "End your answer with #### and the number."


@dataclass(frozen=True)
class Question:
    line: int
    text: str
    expected: str


def read_questions(path: Path, limit: int) -> list[Question]:
    questions = []
    for line, entry in read_json_lines(path):
        text, answer = entry.get("question"), entry.get("answer")
        if not isinstance(text, str) or not text.strip() or type(answer) not in (str, int, float):
            raise KilnError(f'{path}, line {line}: it needs a "question" and an "answer", as in GSM8K')
        ending = _plain(str(answer).rpartition("####")[2]).strip()
        if not re.fullmatch(_NUMBER, ending):
            raise KilnError(
                f"{path}, line {line}: the answer must end with #### and a number, such as 1,234.5"
            )
        questions.append(Question(line, text, _canonical(ending)))
    return questions[: limit or None]


def final_number(text: str) -> str | None:
    """The number after the last ####, or else the last one in the text."""
    _, marker, ending = _plain(text).rpartition("####")
    marked = re.findall(_NUMBER, ending) if marker else []
    numbers = marked[:1] or re.findall(_NUMBER, _plain(text))
    return _canonical(numbers[-1]) if numbers else None


def _plain(text: str) -> str:
    return text.replace("$", "").replace("{,}", ",").replace("\N{MINUS SIGN}", "-")


def _canonical(number: str) -> str:
    return f"{Decimal(number.replace(',', '')[:_MOST_DIGITS]).normalize() + 0:f}"


def needed_because(evidence: Evidence) -> list[str]:
    return numeric_differences(evidence.baseline, evidence.candidate, evidence.plan.accuracy.neutral_patches)


def steps(evidence: Evidence) -> list[str]:
    return _STEPS


def tasks(run: Run) -> list[Task]:
    sides = (run.baseline, run.baseline, run.candidate)
    return [
        Task(name, side, lambda step: _answer(step, run.inputs[NAME]))
        for name, side in zip(_STEPS, sides, strict=True)
    ]


def collect(run: Run) -> None:
    for task in tasks(run):
        run.do(task)


def _answer(step: Step, questions: Sequence[Question]) -> None:
    plan, model = step.plan.accuracy, step.model["id"]

    def ask(question: Question) -> dict[str, Any]:
        messages = [{"role": "user", "content": f"{question.text}\n{_INSTRUCTION}"}]
        request = {"model": model, "messages": messages, "temperature": 0, "max_tokens": plan.max_tokens}
        reply = step.api.call(CHAT, request | plan.extra_body)
        if (message := reply.message()) is None:
            raise ServerFailure(f"the question on line {question.line} got {reply.describe()}")
        reasoning = message.get("reasoning") or message.get("reasoning_content")
        texts = {"reasoning": str(reasoning or ""), "text": str(message.get("content") or "")}
        return {"line": question.line, "expected": question.expected, **texts}

    step.folder.write_json(_ANSWERS, in_streams(ask, questions, plan.streams))


def judge(evidence: Evidence) -> Outcome:
    runs = [(evidence / name).json(_ANSWERS) for name in _STEPS]
    checks = compare_answers(runs[0], runs[1], runs[2], evidence.plan.accuracy)
    why = Check("needed because these differ", None, ", ".join(needed_because(evidence)))
    return Outcome.of(NAME, [why, *checks], checks[0].detail)


def compare_answers(
    baseline: list[dict[str, Any]],
    again: list[dict[str, Any]],
    candidate: list[dict[str, Any]],
    plan: Accuracy,
) -> list[Check]:
    count = len(baseline)

    def right(answers: list[dict[str, Any]]) -> int:
        return sum(final_number(answer["text"]) == answer["expected"] for answer in answers)

    def changed(answers: list[dict[str, Any]]) -> int:
        return sum(_gist(ours) != _gist(theirs) for ours, theirs in zip(answers, baseline, strict=True))

    def identical(answers: list[dict[str, Any]]) -> int:
        return sum(ours == theirs for ours, theirs in zip(answers, baseline, strict=True))

    usual = (right(baseline) + right(again)) / 2
    scores = f"{right(candidate) / count:.1%} of {count} against the baseline's {usual / count:.1%}"
    if usual:
        score = Check("score", (usual - right(candidate)) / count <= plan.max_score_drop, scores)
    else:  # no candidate could do worse, so a pass would mean nothing
        score = Check(
            "score", False, "the baseline got none right; check the questions and accuracy.max_tokens"
        )
    return [
        score,
        Check(
            "greedy answers",
            (changed(candidate) - changed(again)) / count <= plan.max_changed_answers,
            f"{changed(candidate)} of {count} differ from the baseline's, "
            f"which changed {changed(again)} of its own",
        ),
        Check(
            "word for word",
            None,
            f"{identical(candidate)} the same; the baseline repeated {identical(again)}",
        ),
    ]


def _gist(answer: dict[str, Any]) -> str:
    return final_number(answer["text"]) or str(answer["text"])
