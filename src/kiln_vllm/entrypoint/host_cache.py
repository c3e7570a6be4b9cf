"""Choose the size of the KV cache's copy in host memory, and give vLLM the flags for it and for the store."""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from kiln.errors import KilnError
from kiln.formats import flags
from kiln.formats.flags import Flags
from kiln.formats.switches import is_on
from kiln_vllm.checkpoint import folder, glm, memory
from kiln_vllm.checkpoint.serving import Serving
from kiln_vllm.entrypoint import caches, host_memory, memory_files, standby
from kiln_vllm.facts import Facts
from kiln_vllm.histories import settings, store, writer
from kiln_vllm.histories.tiers import HOST_CACHE, STORE, Tier

FEATURE, SWITCH, TOKENS = "host-cache", "KILN_HOST_CACHE", "KILN_HOST_CACHE_TOKENS"
NUMBERS = (TOKENS, *settings.LIMITS)
# Ten agents' histories at their longest.
_TOKENS = 2_000_000
_GIB = 1 << 30
# For each rank, and once more for the engine and the API.
_WORKING_BYTES = 8 * _GIB
_LEAST_BYTES = _GIB
# A turn costs the engine time for each chunk of its history. Larger ones leave more to compute again.
BLOCKS_PER_CHUNK = 4
_SIZE = "kv-offloading-size"
# vLLM refuses some of these beside a host cache. With the others a block of it could be stale or incomplete.
_CONFLICTING = (
    "checkpoint-prepare-on-startup",
    "enable-elastic-ep",
    "enable-lora",
    "enable-return-routed-experts",
    "enable-sleep-mode",
    "kv-transfer-config",
    "scheduler-cls",
    "use-replayssm",
    "weight-transfer-config",
)
# With another value, the ranks do not share one cache on one machine, or the server does not generate.
_USUAL = {
    **{f"{kind}-parallel-size": ("1",) for kind in ("data", "pipeline", "prefill-context", "decode-context")},
    "nnodes": ("1",),
    "distributed-executor-backend": ("mp", "uni"),
    "kv-offloading-backend": ("native",),
    "enable-prefix-caching": ("True",),
    "runner": ("auto", "generate"),
    "convert": ("auto", "none"),
}


@dataclass(frozen=True)
class Choice:
    detail: str  # with no size, why there is none
    size: int = 0  # in bytes; 0 leaves it to vLLM and the flags
    model: Path = Path()
    is_short: bool = False  # whether more memory would give a larger one

    @property
    def tier(self) -> Tier:
        return Tier(HOST_CACHE, bool(self.size), self.detail)


def switches(image: Facts) -> tuple[str, ...]:
    return (SWITCH, settings.SWITCH) if image.has(FEATURE) else ()


def is_asked_for(image: Facts, environ: Mapping[str, str]) -> bool:
    return image.has(FEATURE) and is_on(SWITCH, environ)


def choose(asked: Flags, environ: Mapping[str, str]) -> Choice:
    """It goes by totals, since the release that this one replaces may still hold its own cache."""
    if _asks_for_none(asked):
        return Choice(f"--{_SIZE} is 0")
    model = folder.locate(asked.model, asked.get("revision"), environ) if asked.model else None
    token_bytes = model and _token_bytes(model, asked)
    objection = next(_objections(asked, environ), None)
    if objection or not (model and token_bytes):
        why = objection or "a model that is not GLM-5.2 in a local folder"
        return Choice(f"with {why} only vLLM's own flags make one")

    given = asked.offloaded_bytes
    total, limit = host_memory.host_bytes("MemTotal"), host_memory.limit_bytes()
    has = f"the host has {total / _GIB:.0f} GiB" + (f" and the container {limit / _GIB:.0f}" if limit else "")
    if given >= (limit or total):
        raise KilnError(f"--{_SIZE} asks for {given / _GIB:g} GiB of memory, and {has}")
    if given:
        return Choice(f"{_amount(given, token_bytes)}, as --{_SIZE} asks", given, model)
    room = share(total, limit, weight_bytes(model), asked.gpus)
    if room < _LEAST_BYTES:
        return Choice(has, is_short=True)
    wanted = max(int(environ.get(TOKENS) or _TOKENS) * token_bytes, 1 << 26)
    size = min(room, wanted)
    return Choice(f"{_amount(size, token_bytes)}; {has}", size, model, is_short=room < wanted)


def weight_bytes(model: Path) -> int:
    return sum(path.stat().st_size for path in model.glob("*.safetensors") if path.is_file())


def share(total: int, limit: int | None, weights: int, ranks: int) -> int:
    """From a quarter to a half of what the server does not need itself.

    Within that, it leaves the page cache room for the weights, which the next release reads as it gets ready.
    """
    working = _WORKING_BYTES * (ranks + 1)
    free = total - working
    return min(max(free - weights, free // 4), ((limit or total) - working) // 2)


def arrange(image: Facts, asked: Flags, environ: Mapping[str, str]) -> tuple[Flags, list[Tier]]:
    """The server's flags, and what to tell the operator. The cache's files stay open, for vLLM to inherit."""
    if image.has(FEATURE):
        store.expire(settings.ROOT, settings.limits(environ)[1])
        if standby.is_held(environ) and os.path.isdir(settings.ROOT):  # noqa: PTH112
            writer.announce_successor(settings.ROOT)
    choice = choose(asked, environ) if is_asked_for(image, environ) else Choice(f"{SWITCH} is not 1")
    if not choice.size:
        caches.require_shared_memory(asked.offloaded_gib)
        tiers = [choice.tier, Tier(STORE, False, "it needs the host cache")] if image.has(FEATURE) else []
        # vLLM takes a size of 0 for a cache with no size, and ends.
        return (asked.without(_SIZE) if _asks_for_none(asked) else asked), tiers

    extra = {
        "spec_name": "HostCache",
        "spec_module_path": "kiln_vllm.features.host_cache.spec",
        "holder": os.getpid(),
        "descriptors": memory_files.create(),
        "blocks_per_chunk": BLOCKS_PER_CHUNK,
        "may_shrink": not asked.offloaded_bytes,
    }
    stored = settings.choose(image.image_id, asked, choice.model, environ)
    if isinstance(stored, str):
        below = Tier(STORE, False, stored)
    else:
        below = Tier(STORE, True, f"{stored['root']}, up to {stored['gib']} GiB for {stored['hours']} hours")
        tier = {"type": "HistoryTier", "module_path": "kiln_vllm.features.host_cache.tier"}
        extra["secondary_tiers"] = [{**tier, "settings": stored}]
    transfer = {"kv_load_failure_policy": "recompute", "kv_connector_extra_config": extra}
    sized = [] if asked.offloaded_bytes else [f"--{_SIZE}={choice.size / _GIB}"]
    added = flags.parse([*sized, f"--kv-transfer-config={json.dumps(transfer)}"])
    return added.over(asked), [choice.tier, below]


def _asks_for_none(asked: Flags) -> bool:
    is_native = asked.get("kv-offloading-backend", "native") == "native"
    return _SIZE in asked.values and is_native and not asked.offloaded_bytes


def _objections(asked: Flags, environ: Mapping[str, str]) -> Iterator[str]:
    yield from (f"--{name}" for name in _CONFLICTING if asked.get(name))
    for name, usual in _USUAL.items():
        if (value := asked.get(name)) is not None and str(value) not in usual:
            yield f"--no-{name}" if value is False else f"--{name} {value}"
    if "hisparse" in str(asked.get("attention-config")):
        yield "HiSparse"
    if "expandable_segments:True" in environ.get("PYTORCH_CUDA_ALLOC_CONF", ""):
        yield "expandable_segments in PYTORCH_CUDA_ALLOC_CONF"
    if environ.get("VLLM_USE_SIMPLE_KV_OFFLOAD", "0") != "0":
        yield "VLLM_USE_SIMPLE_KV_OFFLOAD"
    if environ.get("VLLM_KV_CACHE_LAYOUT"):
        yield "VLLM_KV_CACHE_LAYOUT"


def _token_bytes(model: Path, asked: Flags) -> int | None:
    with suppress(OSError, ValueError):
        config = json.loads((model / "config.json").read_bytes())
        if isinstance(config, dict) and config.get("model_type") == glm.MODEL_TYPE:
            return memory.estimate(folder.Checkpoint(model, config), Serving(asked, None)).token_bytes
    return None


def _amount(size: int, token_bytes: int) -> str:
    return f"{size / _GIB:.1f} GiB, for about {size // token_bytes // 1000:,}k tokens"
