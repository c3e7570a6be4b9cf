"""The self-test's checks, in order. A failure that leaves the later ones nothing to say ends them."""

import json
import os
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from kiln.errors import KilnError, UsageError
from kiln.formats import flags, server_log, switches
from kiln.system import programs
from kiln_vllm import facts
from kiln_vllm.checkpoint import folder, glm, verdict
from kiln_vllm.checkpoint.folder import Checkpoint
from kiln_vllm.checkpoint.serving import Serving
from kiln_vllm.doctor import libraries
from kiln_vllm.doctor.finding import Finding
from kiln_vllm.doctor.nvidia import CallError, Driver
from kiln_vllm.selftest import server
from kiln_vllm.small_glm.design import SHAPES, Design

Findings = Iterator[tuple[str, Finding]]

# With all of a GPU, three layers would get a cache forty times longer than the real model's.
_MEMORY_SHARE = "--gpu-memory-utilization=0.3"
# A site's first layers may be all that one GPU has room for. This holds the profile's context twice.
_SITE_CACHE = "--kv-cache-memory-bytes=3000000000"


@dataclass(frozen=True)
class Request:
    shape: str
    model: str | None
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
    site = None
    if request.model is not None:
        site = _site_checkpoint(request.model, image, request.args)
        ranks = request.ranks or (wanted if wanted > 1 else ranks)  # the kernels are for a rank's share of it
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
    args += [_SITE_CACHE] if site else []
    with tempfile.TemporaryDirectory(prefix="kiln-selftest-", dir=request.scratch) as scratch:
        run = _Run(image, site or design, Path(scratch), [*args, *request.args], request.log)
        try:
            yield from run.findings(server.ONE_GPU_ENV if shared else {}, deadline)
        except KilnError as error:
            yield "serving", Finding("fail", str(error), f"The server's log is {request.log}.")


def _site_checkpoint(model: str, image: facts.Facts, args: Sequence[str]) -> Checkpoint:
    asked = flags.effective(image.args, args)
    place = folder.locate(model, asked.get("revision"), os.environ)
    if place is None:
        raise UsageError(
            f"{model!r} is no folder that this user can reach; mount it, as in `-v /srv/glm:/model:ro`"
        )
    checkpoint = folder.read(place)
    if found := verdict.faults(checkpoint, Serving(asked, image.marlin_types)):
        raise KilnError(f"{model} cannot be served: " + "; ".join(found))
    config = checkpoint.config
    if config.get("model_type") != glm.MODEL_TYPE or not checkpoint.tensors:
        raise UsageError(
            f"{model} is not a {glm.MODEL_TYPE} model in safetensors, and --model knows no other"
        )
    if checkpoint.quantization and not glm.is_tested(checkpoint):
        raise UsageError(
            f"{model} is quantized otherwise than in NVFP4 or FP8, and --model knows no other way"
        )
    if unknown := glm.unusual_settings(config):
        raise UsageError(f"the float32 model of --model does not know {model}'s {', '.join(unknown)}")
    return checkpoint


def _doctor(gpus: int, seconds: float) -> list[tuple[str, Finding]]:
    done = programs.run(["kiln-doctor", "--json", f"-tp={gpus}"], timeout=seconds)
    try:
        checks = json.loads(done.stdout)["checks"]
        # That one is about some other server, such as an earlier self-test's.
        return [(name, Finding(**each)) for name, each in checks.items() if name != "features"]
    except ValueError:
        raise KilnError(f"kiln-doctor {done.describe()}") from None


@dataclass(frozen=True)
class _Run:
    image: facts.Facts
    model: Design | Checkpoint
    folder: Path
    args: list[str]
    log: Path

    def findings(self, env: dict[str, str], deadline: float) -> Findings:
        # These import torch, which a machine that has already failed need not wait for.
        from kiln_vllm.selftest import answers, numbers, parts, subject
        from kiln_vllm.selftest.reference import Reference
        from kiln_vllm.small_glm.checkpoint import write_checkpoint

        if isinstance(self.model, Design):
            design, origin = self.model, "random weights"
            write_checkpoint(design, self.folder)
        else:
            design, origin = None, str(self.model.folder)
            subject.write_first_layers(self.model, self.folder)
        written, prompts = folder.read(self.folder), subject.Prompts(self.folder, ordinary=not design)
        size, layers = (
            sum(each.size for each in written.tensors.values()),
            written.config["num_hidden_layers"],
        )
        yield "model", Finding("ok", f"{size / 1e9:.1f} GB of {origin}, in {layers} layers and MTP")

        asked, began = flags.effective(self.image.args, self.args), time.monotonic()
        args, recording = [*parts.ARGS, *self.args], self.folder / "recording"
        with server.serve(self.folder, self.log, args, env | parts.ENV, deadline - began) as running:
            yield "start", Finding("ok", f"healthy after {time.monotonic() - began:.0f} s")
            samples = answers.samples(running, prompts)
            # A trained model's first layers alone write nonsense, which its draft cannot foresee.
            if design and asked.get("speculative-config"):
                yield "drafts", answers.check_drafts(running)
            if design and asked.get("reasoning-parser"):
                yield "thinking", answers.check_thinking(running, design)
            if design and asked.get("tool-call-parser"):
                yield "tool-call", answers.check_tool_call(running)
            recorded = parts.record(running, prompts([parts.PROMPT], 0)[0], recording)
            yield "backends", self._backends(running.log(), written.quantization.get("quant_method") == "fp8")

        quantized = (
            asked.get("moe-backend") != "marlin"
            or any(
                each.dtype.startswith("F8")
                for name, each in written.tensors.items()
                if name.endswith(".weight")
            )
            or bool(asked.get("quantization-config"))
            or switches.is_on("KILN_DRAFT_NVFP4", os.environ)
        )
        yield from parts.check(recording, recorded, Reference(self.folder), quantized)
        allowed = answers.QUANTIZED_ERROR if quantized else answers.BF16_ERROR
        measure = numbers.rms if design else numbers.usual_rms
        yield (
            "numbers",
            answers.check_numbers(samples, Reference(self.folder, fp8_indexer=True), allowed, measure),
        )

    def _backends(self, log: str, is_fp8: bool) -> Finding:
        """Judged by the image's own variables, so that one which the container overrides shows as a fault."""
        image = self.image
        # An image made for NVFP4 serves FP8 too, but with neither Marlin nor kiln's kernels.
        is_foreign = is_fp8 and bool(image.marlin_types)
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
