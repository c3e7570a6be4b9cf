"""Stage 1: the kernels' own benchmarks, from each image whose kernels differ, with no model loaded."""

import re
from collections.abc import Iterator, Sequence
from statistics import geometric_mean

from kiln.deploy.waiting import ServerFailure
from kiln.errors import KilnError
from kiln.gate.evidence import Folder
from kiln.gate.measure.api import json_object
from kiln.gate.night import Night
from kiln.gate.run.launchers.base import Launcher
from kiln.gate.side import Side
from kiln.system.progress import say

NAME = "kernels"
_RESULT, _OUT, _MARK = "result.json", "/tmp/kiln-kernels", "kiln: the benchmark's JSON follows"
# The sizes of a decode step at one stream and at ten, and for the experts a prefill too.
_OPTIONS = {
    "gemm": f"--tokens=4,40 --out={_OUT}",
    "moe": f"--tokens=4,40,2048 --no-humming --out={_OUT}",
    # Two builds are compared only on the same cases, so these are the ones that every image has.
    "attention": f"--tokens=4,40 --cases 64k 64k-shared 2k 1000-padded 50 --out={_OUT}",
    "fused": "",
}


def _steps(side: Side) -> dict[str, str]:
    """By benchmark. A step is named for the library's hash, so images that share a library share its step."""
    libraries = (side.record or {}).get("gpu_code", {}).get("libraries", [])
    return {
        kernel: f"{NAME}/{kernel}-{library['sha256'][:12]}"
        for library in libraries
        for kernel in _OPTIONS
        if library["path"].endswith(f"/kiln_kernels/_{kernel}.so") and re.fullmatch(r"\w+", library["sha256"])
    }


def wanted(sides: Sequence[Side]) -> Iterator[tuple[str, str, Side]]:
    """Each benchmark and step, with an image to run it in, where a library has more than one build."""
    for kernel in _OPTIONS:
        builds = {_steps(side)[kernel]: side for side in reversed(sides) if kernel in _steps(side)}
        yield from ((kernel, step, side) for step, side in reversed(builds.items()) if len(builds) > 1)


def collect(night: Night, launcher: Launcher) -> None:
    for kernel, step, side in wanted(launcher.sides) if night.plan.screening.kernels else ():
        if not launcher.runs_jobs:
            say("the arms' kernels differ, but their benchmarks are not run, as the plan has no server.job")
            return
        if not (night / step).has(_RESULT):
            say(f"{step}, in the {side.name}")
            launcher.stop()
            benchmark = f"python3 -m kiln_kernels.{kernel}.benchmark {_OPTIONS[kernel]}"
            script = f'{benchmark}; status=$?; echo "{_MARK}"; cat {_OUT}/*.json 2>/dev/null; exit $status'
            try:
                said = launcher.run_job(side, ["bash", "-c", script])
            except ServerFailure as error:
                raise KilnError(f"cannot run a benchmark in the {side.name}: {error}") from None
            (night / step).write_text("output.log", said.output)
            (night / step).write_json(_RESULT, {"status": said.status})


def _microseconds(folder: Folder) -> list[float]:
    """Of kiln's kernel in each case. Empty for a benchmark that writes no JSON."""
    found = re.search(r"(?ms)^\{.*^\}", folder.text("output.log").partition(_MARK)[2])
    results = json_object(found[0] if found else "").get("results", [])
    return [time for each in results if (time := each.get("kiln_us") or each.get("us", {}).get("kiln"))]


def losers(night: Night) -> dict[str, str]:
    """Why each arm that leaves here does. A benchmark that passes for no build says nothing of any arm."""
    found: dict[str, str] = {}
    done = [
        step for _, step, _ in wanted([night.baseline, *night.arms.values()]) if (night / step).has(_RESULT)
    ]
    passed = [step for step in done if (night / step).json(_RESULT)["status"] == 0]
    for arm, side in night.arms.items():
        for kernel, step in _steps(side).items():
            theirs = _steps(night.baseline).get(kernel)
            if step == theirs or step not in done:
                continue
            if step not in passed and any(each.startswith(f"{NAME}/{kernel}-") for each in passed):
                found.setdefault(arm, f"its {kernel} kernels fail their benchmark; see {step}/output.log")
            elif step in passed and theirs in passed:
                new, old = _microseconds(night / step), _microseconds(night / theirs)
                slower = geometric_mean(new) / geometric_mean(old) - 1 if new and len(new) == len(old) else 0
                if slower > night.plan.screening.kernel_margin:
                    found.setdefault(
                        arm, f"its {kernel} kernels take {slower:.0%} longer than the baseline's"
                    )
    return found
