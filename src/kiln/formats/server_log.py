"""What a vLLM server's log must show of its start, and the lines that tell of a fault."""

import math
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from kiln.formats import features, flags, logged_flags
from kiln.formats.features import Feature
from kiln.formats.jit_log import COMPILING, NOT_COMPILING

FALLBACK = (
    r"[Ff]all(?:ing|s)? back\b|\b[Ff]allback to\b|FlashInfer kernels are disabled"
    r"|FlashInfer All Reduce is disabled|Failed to initialize FlashInfer|Skipping CUDA graph capture"
)
# The patch that gives a server the image's kernels.
PRECOMPILING_PATCH = "fast-start"
CRASH = (
    rf"{NOT_COMPILING}|"
    r"(?:died|exited) unexpectedly|EngineCore (?:failed to start|encountered a fatal error)|EngineDeadError"
    r"|WorkerProc (?:failed|hit an exception|initialization failed)|CUDA out of memory|NCCL error"
    # With no IMEX channel FlashInfer is refused fabric handles, says so, and uses file descriptors.
    r"|(?<!exporting the allocation failed: )CUDA error"
)
# vLLM keeps one of two scales that differ, warns, and then computes wrong numbers.
_WRONG_SCALES = (
    r"w1_weight_(?:scale_2|global_scale) must match w3_weight_(?:scale_2|global_scale)"
    r"|In NVFP4 linear, the (?:weight global scale is|global scale for weight are) different"
)
_FAULT = re.compile(f"{FALLBACK}|{CRASH}|{_WRONG_SCALES}")
_COLOUR = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")
PROCESS = r"(?:\(\w+ pid=\d+\) +)?"
HEADER = re.compile(
    rf"{PROCESS}(?P<level>DEBUG|INFO|WARNING|ERROR|CRITICAL) [\d-]+ [\d:.]+ \[(?P<file>[\w./]+):\d+\] ?"
)
# The classes of MoE layer that a --moe-backend may give, where their names do not hold the flag's value.
_MOE_CLASSES = {
    "marlin": "Marlin|^Sm90",  # kiln's own hold Marlin's weights, and hand it what they do not take
    "flashinfer_trtllm": "^TrtLlm",
    "flashinfer_cutlass": "^FlashInferExperts",
}


@dataclass(frozen=True)
class Check:
    name: str
    ok: bool | None  # None: shown, but it decides nothing, or the server gave nothing to decide by
    detail: str


@dataclass(frozen=True)
class Asked:
    """What a server was started with, and so what its log must show."""

    profile: Sequence[str] = ()  # the image's arguments
    site: Sequence[str] = ()  # the container's
    env: Mapping[str, str] = field(default_factory=dict)
    patches: Collection[str] = ()  # without .patch
    features: Sequence[Feature] = ()
    arm: str = ""
    effects: Mapping[str, str] = field(
        default_factory=dict
    )  # the line that shows each set of switches at work
    attention_backend: str = ""  # these two replace what the flags ask for
    moe_backend: str = ""
    allow: Sequence[
        str
    ] = ()  # patterns of flags that need not have arrived, and of features that may be inactive


def lines(log: str) -> list[str]:
    """Without colours, and with each redrawing of a progress bar as a line of its own."""
    return [line for line in re.split(r"[\r\n]+", _COLOUR.sub("", log)) if line.strip()]


def quotes_a_request(line: str) -> bool:
    header = HEADER.match(line)
    return header is not None and header["file"].endswith("request_logger.py")


def fault_in(line: str) -> str | None:
    """The words that tell of a fallback, a crash or wrong scales. They are never a request's."""
    found = _FAULT.search(line)
    return found[0] if found and not _is_debug(line) and not quotes_a_request(line) else None


def faults(log: str) -> list[str]:
    return [line for line in lines(log) if fault_in(line)]


def seen(name: str, pattern: str, log: str) -> Check:
    found = re.search(pattern, log, re.MULTILINE)
    return Check(name, bool(found), found[0][:200] if found else f"no line of the log matches {pattern}")


def check(log: str, asked: Asked, matched: Collection[str] = ()) -> Iterator[Check]:
    """Ranks, backends, graphs, flags and switches. `matched` are patterns of lines since removed from it."""
    whole, log = "\n".join(lines(log)), "\n".join(line for line in lines(log) if not _is_debug(line))
    logged = logged_flags.read(log)
    if logged is None:
        yield Check(
            "vLLM's log", False, "it has no 'non-default args' line; is this the whole log, at INFO level?"
        )
        return
    profile, site = flags.parse(asked.profile), flags.parse(asked.site)
    wanted = site.over(profile).values
    if site.config:  # only the server can read that file, so its own account stands for the profile's
        wanted = {name: _value(text) for name, text in logged.items()} | site.values
    yield _ranks(log, wanted)
    attention = asked.attention_backend or _text(wanted, "attention-backend")
    yield _backend("attention backend", "attention", attention, log)
    yield _backend("MoE backend", "moe", asked.moe_backend or _text(wanted, "moe-backend"), log)
    yield from _graphs(log, wanted, logged)
    yield _profile(profile, site, logged, asked.allow)
    if PRECOMPILING_PATCH in asked.patches:
        yield _precompiled(log)
    yield from _features(log, asked, _world_size(log, wanted))
    switches = _switches(asked, wanted)
    for key, pattern in asked.effects.items():
        if pattern and switches.issuperset(key.split()):
            effect = seen(f"{key or 'the target'} takes effect", pattern, whole)
            yield Check(effect.name, True, pattern) if not effect.ok and pattern in matched else effect


def _is_debug(line: str) -> bool:
    """At that level vLLM repeats itself, and tells of each thing that it tried.

    Every header counts, as ranks may write into the middle of each other's lines and progress bars.
    """
    return "DEBUG" in line and {header["level"] for header in HEADER.finditer(line)} == {"DEBUG"}


def _value(logged: str) -> Any:
    return {"True": True, "False": False, "None": None}.get(logged, logged)


def _text(wanted: Mapping[str, Any], name: str) -> str:
    return str(wanted.get(name) or "")


def _switches(asked: Asked, wanted: Mapping[str, Any]) -> set[str]:
    """Each patch, feature, VARIABLE=value, --flag and --flag=value of the server, and its arm's names."""
    given = {f"--{name}": value for name, value in wanted.items() if value}
    names = (f"arm={name}" for name in asked.arm.split("+"))
    return {
        *names,
        *asked.patches,
        *(feature["name"] for feature in asked.features),
        *given,
        *(f"{key}={value}" for key, value in {**asked.env, **given}.items()),
    }


def _features(log: str, asked: Asked, ranks: int) -> Iterator[Check]:
    """Each feature that is asked for must have reported itself active, on every rank."""
    owed = features.expected(asked.features, asked.env, ranks)
    reported = features.parse(line for line in log.splitlines() if not quotes_a_request(line))
    faults = features.faults([*owed, *reported])
    for name in sorted({report.feature for report in owed}):
        if name not in faults:
            yield Check(f"feature {name}", True, "active")
        else:
            is_allowed = any(re.search(pattern, f"feature {name}") for pattern in asked.allow)
            yield Check(f"feature {name}", None if is_allowed else False, f"not active: {faults[name]}"[:400])


def _joined(log: str) -> list[tuple[str, str]]:
    return re.findall(r"\bworld_size=(\d{1,6}) rank=(\d{1,6}) local_rank=\S+ distributed_init_method", log)


def _parallel_sizes(wanted: Mapping[str, Any]) -> list[int]:
    kinds = ("tensor", "pipeline", "prefill-context", "data")
    return [
        int(size) if (size := _text(wanted, f"{kind}-parallel-size")).isdecimal() else 0 for kind in kinds
    ]


def _world_size(log: str, wanted: Mapping[str, Any]) -> int:
    if any(sizes := _parallel_sizes(wanted)):
        return math.prod(filter(None, sizes))
    return max((int(size) for size, _ in _joined(log)), default=1)


def _ranks(log: str, wanted: Mapping[str, Any]) -> Check:
    joined, sizes, asked = _joined(log), _parallel_sizes(wanted), _world_size(log, wanted)
    ranks = sorted(int(rank) for _, rank in joined)
    # Replicas of a model with experts number their ranks together. Others each start from 0.
    replicas = sizes[-1] if sizes[-1] and {int(size) for size, _ in joined} == {asked // sizes[-1]} else 1
    if again := [rank for rank in ranks if ranks.count(rank) > replicas]:
        return Check("ranks", False, f"rank {again[0]} started more than once")
    whole = len(ranks) == asked and max(ranks) < asked // replicas
    return Check("ranks", whole, f"{len(ranks)} of {asked} joined: {ranks}")


def _backend(name: str, layer: str, wanted: str, log: str) -> Check:
    """From the first table of layers that vLLM logs, which is the model's. A draft's may differ."""
    table = [*log.split("Backends selected for "), ""][1]
    found = sorted(set(re.findall(rf" {layer} +\| +\d+ \| (\w+)(?!.*indexer\.k_cache)", table)))
    used = " and ".join(found) or "not in the log"
    if wanted.lower() in ("", "auto"):
        return Check(name, None, f"{used}; neither the profile nor the plan asks for one")
    plain = wanted.lower().replace("-", "_")
    pattern = f"^{re.escape(plain)}$"
    if layer == "moe":
        pattern = _MOE_CLASSES.get(plain, re.escape(plain.replace("_", "")))
    ok = bool(found) and all(re.search(pattern, each, re.IGNORECASE) for each in found)
    return Check(name, ok, used if ok else f"{used}, where {wanted} was asked for")


def _graphs(log: str, wanted: Mapping[str, Any], logged: Mapping[str, str]) -> Iterator[Check]:
    compilation = str(wanted.get("compilation-config"))
    mode = re.search(r"'cudagraph_mode': (?:<CUDAGraphMode\.|')(\w+)", compilation)
    if wanted.get("enforce-eager") or (
        mode[1].upper() == "NONE" if mode else _text(wanted, "optimization-level") == "0"
    ):
        yield Check("graphs", None, "the flags ask for none")
        return
    yield seen("target graphs", r"Capturing CUDA graphs \(\w+\): 100%", log)
    draft = logged.get("speculative-config") or _text(wanted, "speculative-config")
    if draft and "ngram" not in draft and not re.search(r"'enforce_eager': True", draft):
        # With one draft token there is no second draft step, and so no decode graph.
        for stage in (
            ("prefill",) if re.search(r"'num_speculative_tokens': 1\b", draft) else ("prefill", "decode")
        ):
            yield seen(f"draft {stage} graphs", rf"Capturing {stage} CUDA graphs \(\w+\): 100%", log)
    yield seen("graph capture ended", r"Graph capturing finished in \d+ secs", log)


def _precompiled(log: str) -> Check:
    """Another shape or flag may compile. It is told, since that code has no hash in the record."""
    if compiled := sorted(set(re.findall(rf"{COMPILING}: (\w+'s [\w:.]+)", log))):
        return Check("precompiled kernels", None, f"compiled here, with no hash: {', '.join(compiled)[:600]}")
    return Check("precompiled kernels", True, "the server compiled none")


def _profile(
    profile: flags.Flags, site: flags.Flags, logged: Mapping[str, str], allow: Sequence[str]
) -> Check:
    """The profile's flags reached vLLM, but for those that the site replaces."""
    if site.config:
        return Check("profile", None, f"not checked, as --config {site.config} may replace any flag")
    given = {name: value for name, value in profile.values.items() if name not in site.values}
    problems = []
    for name, value in given.items():
        if any(re.search(pattern, f"--{name}") for pattern in allow):
            continue
        if name not in logged and not logged_flags.is_default(name, value):
            problems.append(f"--{name} is not among vLLM's arguments")
        elif name in logged and logged_flags.contradicts(logged[name], value):
            problems.append(f"--{name} is {logged[name][:200]}, not {value}")
    if not given:
        return Check("profile", None, "the image records no flags")
    return Check("profile", not problems, "; ".join(problems) or f"vLLM has all {len(given)} flags")
