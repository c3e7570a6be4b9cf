"""Where each rank's GPU time goes, by category of kernel. It is recorded for people, and never judged."""

import gzip
import re
import zlib
from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from kiln.errors import KilnError
from kiln.gate import nesting
from kiln.gate.evidence import DONE, Evidence
from kiln.gate.measure import bench
from kiln.gate.plan.model import FixedWork
from kiln.gate.run.steps import Step, Task
from kiln.gate.side import BASELINE, CANDIDATE, Side
from kiln.system import files

NAME = "kernel-time"
_FILE = "kernels.json"
# The first that matches a kernel's name. A fused kernel counts as the dearer of its parts.
_PATTERNS = {
    "collectives": r"nccl|all_?reduce|cross_device_reduce|all_?gather|reduce_?scatter|multimem|lamport",
    "experts": r"moe|expert|grouped_?topk|topk_?gating|grouped_?gemm|pick_and_activate",
    "attention": r"flash(?!infer)|attn|attention|fmha|mla|mqa|indexer|fused_q\b|_fused_q_|rope|rotary"
    r"|top_?k_?per_?row|(?:cooperative|persistent)_?topk|prepare_varlen|req_index_to_global"
    r"|norm_and_cache|absorb_and_turn|score_keys|select_top",
    "other GEMMs": r"gemm|gemv|nvjet|cublas|cutlass|splitk|marlin|matmul|scaled_mm",
    "norms": r"norm(?!al)",
}
CATEGORIES = ("experts", "other GEMMs", "attention", "collectives", "norms", "the rest")

Kernels = dict[str, float]  # microseconds, by the kernel's name
Table = dict[str, dict[str, dict[str, dict[str, float]]]]  # milliseconds, by role, phase, rank and category


def category(kernel: str) -> str:
    """By the function's own name if that says, since template arguments and parameters name other things."""
    plain = kernel.replace("(anonymous namespace)::", "")
    for text in (re.split(r"[<(]", plain)[0].replace("cutlass::device_kernel", ""), plain):
        for name, pattern in _PATTERNS.items():
            if re.search(pattern, text, re.IGNORECASE):
                return name
    return CATEGORIES[-1]


def loads(plan: FixedWork) -> dict[str, bench.Load]:
    """Short, as a trace of the whole model gains a megabyte with each step."""
    prompt, reply = min(plan.input_tokens, 16), min(plan.output_tokens, 64)
    return {
        "decode": bench.Load(plan.streams, plan.streams, prompt, reply, plan.seed),
        "prefill": bench.Load(1, 1, plan.input_tokens, 2, plan.seed),
    }


def task(side: Side) -> Task:
    return Task(f"{NAME}/{side.role}", side, _record, optional=True)


def _record(step: Step) -> None:
    phases = {}
    for phase, load in loads(step.plan.fixed_work).items():
        _profiler(step, "start")
        try:
            bench.run(step, phase, load)
        finally:
            _profiler(step, "stop")
        with files.scratch() as folder:
            step.launcher.fetch_traces(step.side, folder)
            phases[phase] = read_traces(folder)
    step.folder.write_json(_FILE, phases)


def _profiler(step: Step, action: str) -> None:
    reply = step.api.call(f"/{action}_profile", {})
    if reply.status != 200:
        raise KilnError(f"/{action}_profile gives {reply.describe()}")


def read_traces(folder: Path) -> dict[str, Kernels]:
    """Each rank's newest trace. PyTorch ends a file's name with the time."""
    newest = {}
    for path in sorted(folder.rglob("*.pt.trace.json*"), key=lambda path: path.name):
        if rank := re.search(r"rank(\d+)\.", path.name):
            newest[int(rank[1])] = path
    if not newest:
        raise KilnError("the profiler left no trace of any rank")
    ranks = {str(rank): _read_trace(path) for rank, path in sorted(newest.items())}
    if empty := [rank for rank, kernels in ranks.items() if not kernels]:
        raise KilnError(f"the trace of rank {empty[0]} holds no kernel; look for CUPTI in the server's log")
    return ranks


def _read_trace(path: Path) -> Kernels:
    try:
        data = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
        return kernel_times(nesting.loads(data.decode(errors="replace"))["traceEvents"])
    except (OSError, EOFError, zlib.error, ValueError, LookupError, TypeError, AttributeError) as error:
        raise KilnError(f"{path.name} is not a trace of PyTorch's profiler: {error}") from None


def kernel_times(events: Iterable[Mapping[str, Any]]) -> Kernels:
    """A kernel may be launched early, and wait for the one before it on its stream. That is not its time."""
    totals: Kernels = defaultdict(float)
    busy_until: dict[object, float] = defaultdict(float)
    for event in sorted(
        (each for each in events if each.get("cat") == "kernel"), key=lambda each: each["ts"]
    ):
        stream, end = event.get("tid"), event["ts"] + event["dur"]
        totals[event["name"]] += max(0, end - max(event["ts"], busy_until[stream]))
        busy_until[stream] = max(busy_until[stream], end)
    return {name: round(time, 1) for name, time in sorted(totals.items(), key=lambda item: -item[1])}


def table(evidence: Evidence) -> Table:
    found: Table = {}
    for role in (BASELINE, CANDIDATE):
        folder = evidence / f"{NAME}/{role}"
        if folder.has(_FILE):
            found[role] = {
                phase: {rank: _by_category(kernels) for rank, kernels in ranks.items()}
                for phase, ranks in folder.typed(_FILE, dict[str, dict[str, Kernels]]).items()
            }
    return found


def why_missing(evidence: Evidence) -> str:
    for role in (CANDIDATE, BASELINE):
        folder = evidence / f"{NAME}/{role}"
        if folder.has(DONE) and (failure := folder.json(DONE)["failure"]):
            return str(failure)
    return ""


def _by_category(kernels: Kernels) -> dict[str, float]:
    sums: dict[str, float] = defaultdict(float)
    for name, microseconds in kernels.items():
        sums[category(name)] += microseconds
    return {name: round(sums[name] / 1000, 3) for name in CATEGORIES}
