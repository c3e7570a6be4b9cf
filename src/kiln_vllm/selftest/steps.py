"""The self-test's checks, in order. A failure that leaves the later ones nothing to say ends them."""

import json
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from kiln.errors import KilnError
from kiln.formats import flags, server_log
from kiln.system import programs
from kiln_vllm import facts
from kiln_vllm.doctor import libraries
from kiln_vllm.doctor.finding import Finding
from kiln_vllm.doctor.nvidia import CallError, Driver
from kiln_vllm.selftest import server
from kiln_vllm.small_glm.design import SHAPES, Design

Findings = Iterator[tuple[str, Finding]]

# With all of a GPU, three layers would get a cache forty times longer than the real model's.
_MEMORY_SHARE = "--gpu-memory-utilization=0.3"


@dataclass(frozen=True)
class Request:
    shape: str
    ranks: int | None
    scratch: Path
    log: Path
    seconds: float
    args: Sequence[str]


def count_gpus() -> int:
    try:
        driver = Driver()
        driver.start()
        return len(driver.gpus())
    except (OSError, CallError):
        return 0  # the doctor says why


def findings(image: facts.Facts, request: Request) -> Findings:
    deadline = time.monotonic() + request.seconds
    profile = flags.parse(image.args)
    found, wanted = count_gpus(), profile.gpus
    # A profile of one GPU is for any model, and GLM's kernels are for a quarter of it.
    whole = wanted if wanted > 1 else 4
    ranks = request.ranks or max(count for count in (1, 2, 4, 8) if count <= max(1, min(found, wanted)))
    shared = ranks > found

    first = [
        (
            "libraries",
            libraries.check(facts.read_json(facts.FOLDER / "gpu-code.json")["gpu_code"]["libraries"]),
        )
    ]
    first += _doctor(1 if shared else ranks, request.seconds)
    yield from first
    if any(finding.status == "fail" for _, finding in first):
        return
    if shared or ranks < wanted:
        detail = f"{ranks} ranks take turns on one GPU" if shared else f"only {ranks} of {wanted} ranks run"
        yield "ranks", Finding("warn", detail, f"Give it {wanted} GPUs, to test the links between them too.")

    args = [f"--tensor-parallel-size={ranks}", *(server.ONE_GPU_ARGS if shared else [_MEMORY_SHARE])]
    if not profile.get("max-model-len"):
        args.append("--max-model-len=131072")  # the config's million would need more cache than the weights
    design = SHAPES[request.shape].cut(ranks, of=whole)
    if not image.has("pruned-experts"):
        design = replace(design, experts=256)
    with tempfile.TemporaryDirectory(prefix="kiln-selftest-", dir=request.scratch) as folder:
        run = _Run(image, design, Path(folder), [*args, *request.args], request.log)
        try:
            yield from run.findings(server.ONE_GPU_ENV if shared else {}, deadline)
        except KilnError as error:
            yield "serving", Finding("fail", str(error), f"The server's log is {request.log}.")


def _doctor(gpus: int, seconds: float) -> list[tuple[str, Finding]]:
    done = programs.run(["kiln-doctor", "--json", f"-tp={gpus}"], timeout=seconds)
    try:
        return [(name, Finding(**each)) for name, each in json.loads(done.stdout)["checks"].items()]
    except ValueError:
        raise KilnError(f"kiln-doctor {done.describe()}") from None


@dataclass(frozen=True)
class _Run:
    image: facts.Facts
    design: Design
    folder: Path
    args: list[str]
    log: Path

    def findings(self, env: dict[str, str], deadline: float) -> Findings:
        # These import torch, which a machine that has already failed need not wait for.
        from kiln_vllm.selftest import answers
        from kiln_vllm.small_glm.checkpoint import write_checkpoint

        write_checkpoint(self.design, self.folder)
        size = sum(path.stat().st_size for path in self.folder.iterdir())
        yield (
            "model",
            Finding("ok", f"{size / 1e9:.1f} GB of random weights, in {self.design.layers} layers and MTP"),
        )

        asked, began = flags.effective(self.image.args, self.args), time.monotonic()
        with server.serve(self.folder, self.log, self.args, env, deadline - began) as running:
            yield "start", Finding("ok", f"healthy after {time.monotonic() - began:.0f} s")
            samples = answers.samples(running)
            if asked.get("speculative-config"):
                yield "drafts", answers.check_drafts(running)
            if asked.get("reasoning-parser"):
                yield "thinking", answers.check_thinking(running, self.design)
            if asked.get("tool-call-parser"):
                yield "tool-call", answers.check_tool_call(running)
            yield "backends", self._backends(running.log())
        in_bf16 = asked.get("moe-backend") == "marlin" and self.design.quantization != "fp8"
        allowed = answers.BF16_ERROR if in_bf16 else answers.QUANTIZED_ERROR
        yield "numbers", answers.check_numbers(samples, self.design, self.folder, allowed)

    def _backends(self, log: str) -> Finding:
        """Judged by the image's own variables, so that one which the container overrides shows as a fault."""
        image = self.image
        # An image made for NVFP4 serves FP8 too, but with neither Marlin nor kiln's kernels.
        is_foreign = self.design.quantization == "fp8" and bool(image.marlin_types)
        asked = server_log.Asked(
            image.args,
            self.args,
            image.env,
            image.patches,
            () if is_foreign else image.features,
            image.arm,
            effects={} if is_foreign else image.target.log,
            moe_backend="auto" if is_foreign else "",
        )
        checks = list(server_log.check(log, asked))
        faults = [f"{each.name}: {each.detail}" for each in checks if each.ok is False]
        if faults := faults + server_log.faults(log):
            mend = f"Unset what overrides the profile. The server's log is {self.log}."
            return Finding("fail", "\n".join(fault[:300] for fault in faults[:5]), mend)
        used = [each.detail.partition(";")[0] for each in checks if each.name.endswith("backend")]
        return Finding("ok", f"{' and '.join(used)}; the log shows all {len(checks)} things asked for")
