"""Checks of shared memory and of the folders that the server writes."""

import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path

from kiln.errors import KilnError
from kiln.formats.flags import Flags
from kiln_vllm.doctor.finding import Finding
from kiln_vllm.entrypoint import caches, host_cache
from kiln_vllm.environment import CACHE, cache_environment, cache_key

_GIB = 1 << 30


def _free(folder: Path) -> int:
    tempfile.TemporaryFile(dir=folder).close()
    return shutil.disk_usage(folder).free


def check_shared_memory(folder: Path = Path("/dev/shm")) -> Finding:
    """vLLM's message queues and NCCL live here. When it fills, a worker dies of SIGBUS."""
    mend = "Use `--shm-size 16g` or `--ipc host`; on Kubernetes, mount an emptyDir with `medium: Memory`."
    try:
        free = _free(folder)
    except OSError as error:
        return Finding("fail", f"cannot write {folder}: {error.strerror}", mend)
    if free < _GIB:
        return Finding("fail", f"{folder} has {free >> 20} MiB free, and should have 1 GiB or more", mend)
    return Finding("ok", f"{folder} has {free / _GIB:.1f} GiB free")


def check_host_cache(asked: Flags, environ: Mapping[str, str]) -> Finding:
    try:
        choice = host_cache.choose(asked, environ)
    except KilnError as error:
        return Finding("fail", str(error), "Leave the flag out, and the server chooses a size.")
    if choice.is_short:
        return Finding("warn", choice.tier.summary, "With more memory, fewer histories are computed again.")
    return Finding("ok", choice.tier.summary)


def check_caches(image_id: str, environ: Mapping[str, str]) -> Finding:
    try:
        caches.prepare(image_id, environ)
    except KilnError as error:
        detail, _, mend = str(error).partition(". ")
        return Finding("fail", detail, mend)
    temporary = Path(environ.get("TMPDIR") or "/tmp")
    try:
        _free(temporary)
    except OSError as error:
        return Finding("fail", f"cannot write {temporary}: {error.strerror}", "Add `--tmpfs /tmp`.")
    key = cache_key(image_id)
    if shared := [
        name for name in cache_environment(image_id) if name != "HOME" and key not in environ[name]
    ]:
        detail = f"{', '.join(shared)} may be shared with other images, whose code a rollback could then load"
        return Finding("warn", detail, f"Unset each, and mount the volume at {CACHE}.")
    folder = Path(environ["VLLM_CACHE_ROOT"]).parent
    free = shutil.disk_usage(folder).free
    if free < _GIB:
        mend = f"Enlarge the volume, or delete the folders of images that will not run again from {CACHE}."
        return Finding("warn", f"{folder} has only {free >> 20} MiB free", mend)
    return Finding("ok", f"{folder} is writable and has {free / _GIB:.1f} GiB free")
