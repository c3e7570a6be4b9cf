"""Gate real images on a GPU, with kiln starting and stopping them: a slow one, a wrong one, and `default`.

It exits 0 if the first two fail for their reasons and the third is promoted. The slow and the wrong one are
`default` with other flags. Each trial has its own ledger, and treats the machine as a spare node.
With `--only night` it ranks three arms in one run instead, and exits 0 if they come in their true order.
"""

import argparse
import json
import random
import re
import shlex
import string
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import tomllib

from kiln.gate.gates.startup import TOOL

CHANNEL = "gate-trial"
DEMANDED = ["startup", "fixed-work", "accuracy", "replay"]
Tables = dict[str, dict[str, Any]]


@dataclass(frozen=True)
class Trial:
    baseline: str
    gates: list[str]
    reason: str  # the pattern of the verdict's reason
    flags: list[str] = field(default_factory=list)
    small: Tables = field(default_factory=dict)  # what it changes in the small GLM's plan


MOE_OFF = {"VLLM_GLM52_SM90_FUSED_MOE": "0", "VLLM_GLM52_SM90_PREFILL_MOE": "0"}
# The arms differ most in decoding, so this work is mostly that. With few layers the host sets the pace.
# `control` is the baseline too, so that arm must show no change.
NIGHT = Trial(
    "control",
    ["startup", "fixed-work"],
    "default passed every gate",
    small={
        "screening": {"spread": 0.02, "finalists": 1},
        "fixed-work": {
            "input_tokens": 256,
            "output_tokens": 640,
            "requests_per_stream": 1,
            "first_token_requests": 8,
            "margin": 0.05,
        },
    },
)
TRIALS = {
    "night": NIGHT,
    "startup": Trial("stock", ["startup"], "every gate passed"),
    "slow": Trial(
        "default",
        ["startup", "fixed-work"],
        "fixed-work: worse",
        ["--enforce-eager", "--max-num-seqs=1", "--max-num-batched-tokens=16"],
        {
            "fixed-work": {
                "input_tokens": 256,
                "output_tokens": 4,
                "requests_per_stream": 1,
                "first_token_requests": 1,
                "kernel_time": False,
            },
        },
    ),
    "wrong": Trial(
        "stock",
        ["startup", "accuracy"],
        "accuracy: (score|greedy answers)",
        ["--hf-overrides", json.dumps({"routed_scaling_factor": 25.0})],
    ),
    "promote": Trial("stock", DEMANDED, "every gate passed"),
}

SMALL_GLM_ARGS = (
    "--tensor-parallel-size=1 --max-model-len=8192 --max-num-seqs=16 "
    "--kv-cache-memory-bytes=1500000000 --gpu-memory-utilization=0.05"
)
# Random weights give a tool call, or a number, only where a grammar leaves them no other choice.
SMALL_GLM: Tables = {
    "startup": {
        "extra_body": {
            "tools": [{"type": "function", "function": TOOL | {"strict": True}}],
            "tool_choice": "required",
            "parallel_tool_calls": False,
            "frequency_penalty": 2,  # or it may pad the arguments with blanks for ever
            "thinking_token_budget": 8,
            "max_tokens": 256,
        },
    },
    # A few layers decode at the host's speed, so the work is mostly prompts. It lasts seconds, and is noisy.
    "fixed-work": {
        "input_tokens": 7000,
        "output_tokens": 24,
        "requests_per_stream": 5,
        "steps": [],
        "extra_time_s": 0,
        "margin": 0.2,
        "ttft_margin": 0.4,
    },
    "agent-loop": {"turns": 0},
    # The digit follows from the words before it, so it changes if any of them does. Rounding alone does that
    # to some answers, since random weights leave the best logits close together.
    "accuracy": {
        "max_tokens": 24,
        "max_score_drop": 0.08,
        "max_changed_answers": 0.35,
        "extra_body": {
            "structured_outputs": {"regex": "[a-z ]{12}[0-9]"},
            "chat_template_kwargs": {"enable_thinking": False},
        },
    },
    "estimate": {"load_s": 60, "tokens_per_s": 100, "prompt_tokens_per_s": 100000},
}


def toml(value: object) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{json.dumps(key)} = {toml(item)}" for key, item in value.items()) + "}"
    return f"[{', '.join(map(toml, value))}]" if isinstance(value, list) else json.dumps(value)


def write_lines(path: Path, entries: list[dict[str, Any]]) -> Path:
    path.write_text("".join(json.dumps(entry) + "\n" for entry in entries))
    return path


def made_up_questions() -> list[dict[str, Any]]:
    """Any model gets about a tenth right, so it is the greedy answers that tell two apart."""
    letters = random.Random(0)
    return [
        {"question": "".join(letters.choices(string.ascii_lowercase + "    ", k=300)), "answer": number % 10}
        for number in range(150)
    ]


def write_plan(trial: Trial, args: argparse.Namespace, out: Path, arms: list[dict[str, Any]]) -> Path:
    calls = [{"prompt": f"Call {number}. " * 50, "max_tokens": 64} for number in range(30)]
    questions = args.questions or write_lines(out / "questions.jsonl", made_up_questions())
    own = {
        "server": tomllib.loads(args.server.read_text()) if args.server else {"runtime": args.runtime},
        "accuracy": {"questions": str(questions.resolve())},
        "replay": {"calls": str((args.calls or write_lines(out / "calls.jsonl", calls)).resolve())},
    }
    plan: Tables = {"server": {"spare": True}}
    for tables in (SMALL_GLM, trial.small, own) if args.small_glm else (own,):
        for name, table in tables.items():
            if name in trial.gates or name not in DEMANDED:
                plan[name] = plan.get(name, {}) | table
    path = out / "plan.toml"
    path.write_text(
        "".join(
            f"{key} = {toml(item)}\n" for key, item in {"gates": trial.gates, "arms": arms, **plan}.items()
        )
    )
    return path


def run(name: str, args: argparse.Namespace) -> bool:
    trial, out = TRIALS[name], args.out.resolve() / name
    out.mkdir(parents=True)

    def kiln(*words: object, check: bool = True) -> subprocess.CompletedProcess[str]:
        command = [sys.executable, "-m", "kiln", *map(str, words), "--ledger", str(out / "releases.jsonl")]
        return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=check)

    site_args = f"{SMALL_GLM_ARGS if args.small_glm else ''} {args.serve_args}"
    env, http = [f"--env={each}" for each in args.env], ["--plain-http"] * args.plain_http
    baseline = getattr(args, trial.baseline)
    kiln("pin", CHANNEL, baseline, f"--model={CHANNEL}", f"--serve-args={site_args}", *env, *http)
    kiln("policy", CHANNEL, f"--gates={','.join(trial.gates if trial is NIGHT else DEMANDED)}")
    if args.model:
        kiln("site", CHANNEL, "--format", args.runtime, "--model-volume", args.model.resolve())
    # Listed from the slowest, so that the order of the plan cannot pass for the ranking.
    arms = [
        {"name": "control", "image": args.control},
        {"name": "moe-off", "env": MOE_OFF},
        {"name": "default"},
    ]
    plan = write_plan(trial, args, out, arms if trial is NIGHT else [])
    options = ("--plan", plan, f"--serve-args={site_args} {shlex.join(trial.flags)}")
    gated = kiln("gate", CHANNEL, args.default, *options, *env, *http, "--json", check=False)
    result = json.loads(gated.stdout or "{}")
    reason, candidate = (
        result.get("reason", "no verdict"),
        "--arm=default" if trial is NIGHT else args.default,
    )
    promoted = kiln("promote", CHANNEL, candidate, *http, check=False).returncode == 0
    good = bool(re.match(trial.reason, reason)) and promoted == (name in ("promote", "night"))
    if trial is NIGHT:
        ranked = {arm["name"]: arm["change"] for arm in result.get("arms", [])}
        good &= list(ranked) == ["default", "moe-off", "control"] and None not in ranked.values()
        reason += f"; {ranked}"
    print(
        f"{name}: {'as expected' if good else 'NOT AS EXPECTED'}; {'not ' * (not promoted)}promoted; {reason}"
    )
    return good


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--default", required=True, metavar="REPO@sha256:DIGEST")
    baseline = parser.add_mutually_exclusive_group(required=True)
    baseline.add_argument("--stock", metavar="REPO@sha256:DIGEST")
    baseline.add_argument("--control", metavar="REPO@sha256:DIGEST", help="in its place, for `--only night`")
    parser.add_argument("--out", type=Path, required=True, help="a new folder for the ledgers and evidence")
    parser.add_argument("--only", choices=TRIALS, help="one trial; `startup` is that gate alone")
    place = parser.add_mutually_exclusive_group(required=True)
    place.add_argument("--model", type=Path, help="the folder of the weights, for a container")
    place.add_argument("--server", type=Path, help="a file with the keys of a plan's [server], for commands")
    parser.add_argument("--runtime", choices=("docker", "podman"), default="docker", help="with --model")
    parser.add_argument("--serve-args", default="", help="more flags for both sides")
    parser.add_argument("--env", action="append", default=[], metavar="NAME=VALUE", help="for both sides")
    parser.add_argument("--calls", type=Path, help="recorded calls to replay (default: made-up ones)")
    parser.add_argument("--plain-http", action="store_true")
    kind = parser.add_mutually_exclusive_group(required=True)
    kind.add_argument("--questions", type=Path, help="for real weights, with the production plan")
    kind.add_argument("--small-glm", action="store_true", help="for the tests' small GLM, on one GPU")
    args = parser.parse_args()
    if (args.only == "night") != bool(args.control):
        parser.error("--only night and --control go together")
    names = [args.only] if args.only else ["slow", "wrong", "promote"]
    if used := [name for name in names if (args.out / name).exists()]:
        parser.error(f"{args.out / used[0]} holds an earlier trial; name another --out")
    try:
        results = [run(name, args) for name in names]
    except subprocess.CalledProcessError as error:  # kiln has said why
        return error.returncode
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
