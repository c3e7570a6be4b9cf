"""What the entry point tells the engine of the store."""

from collections.abc import Mapping
from pathlib import Path
from typing import TypedDict

from kiln.errors import KilnError
from kiln.formats.flags import Flags
from kiln.formats.switches import is_on
from kiln_vllm.checkpoint.serving import Serving
from kiln_vllm.environment import CACHE
from kiln_vllm.histories import identity, store

ROOT = Path(CACHE, "histories")
SWITCH = "KILN_HISTORY_STORE"
# A release has half of the size, which holds 1.46 million tokens. A day's writes are 0.3 of a 960 GB disk.
LIMITS = {"KILN_HISTORY_GIB": 256, "KILN_HISTORY_HOURS": 24, "KILN_HISTORY_DAILY_GIB": 256}


class Settings(TypedDict):
    root: str
    release: str  # the identity of the image, the flags and the variables
    model: str
    code: list[str]
    files: str  # the identity of those two, before vLLM read them
    gib: int
    hours: int
    daily_gib: int


def owner(settings: Settings) -> str:
    return settings["release"] + settings["files"]


def limits(environ: Mapping[str, str]) -> list[int]:
    return [int(environ.get(name) or default) for name, default in LIMITS.items()]


def choose(image_id: str, asked: Flags, model: Path, environ: Mapping[str, str]) -> Settings | str:
    """The settings, or why this server has no store."""
    draft = asked.get("speculative-config")
    has_known_files = Serving(asked, None).reads_files or asked.get("load-format") == "dummy"
    if not is_on(SWITCH, environ):
        return f"{SWITCH} is not 1"
    if not has_known_files or (isinstance(draft, dict) and draft.get("model")) or asked.get("spec-model"):
        return "weights may come from outside the model's folder"
    if environ.get("HF_HUB_OFFLINE") != "1" and model != Path(asked.model or ""):
        return "vLLM may download newer weights"
    if environ.get("VLLM_SERVER_DEV_MODE", "0") != "0":
        return "with VLLM_SERVER_DEV_MODE a request can change the weights"
    if not str(asked.get("prefix-caching-hash-algo") or "sha256").startswith("sha256"):
        return "with this --prefix-caching-hash-algo each start has other hashes"
    try:
        store.make_private(ROOT)
        code = identity.outside_code(environ)
        files = identity.of_files(str(model), code)
    except OSError as error:
        return f"cannot use {error.filename or ROOT}: {error.strerror}"
    except KilnError as error:
        return str(error)
    gib, hours, daily_gib = limits(environ)
    return Settings(
        root=str(ROOT),
        release=identity.of_settings(image_id, asked, environ),
        model=str(model),
        code=code,
        files=files,
        gib=gib,
        hours=hours,
        daily_gib=daily_gib,
    )
