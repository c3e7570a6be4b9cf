"""Make sure that the server's caches have a place: the compilers', and the KV cache's copy."""

import errno
import os
import shutil
import tempfile
import uuid
from collections.abc import Mapping
from pathlib import Path

from kiln.errors import KilnError
from kiln_vllm.environment import CACHE, cache_environment

# A first start of an image with precompiled kernels writes about 20 MB.
_ROOM = 256 << 20


def require_shared_memory(gib: int, folder: Path = Path("/dev/shm")) -> None:
    """For a copy of the KV cache. vLLM would find out only after it has loaded the weights."""
    if gib and (free := shutil.disk_usage(folder).free) < gib << 30:
        raise KilnError(
            f"--kv-offloading-size needs {gib} GiB of {folder}, which has {free / (1 << 30):.1f}. "
            f"Use `--shm-size {gib + 16}g`, which kiln renders if the pin's --serve-args has that flag."
        )


def spilled(image_id: str, environ: Mapping[str, str]) -> dict[str, str]:
    """A folder in /tmp for each cache whose volume is full, where a rank would fail after it has loaded."""
    spare = Path(environ.get("TMPDIR") or "/tmp", "kiln-cache")
    folders = {name: environ.get(name) or default for name, default in cache_environment(image_id).items()}
    full = {name: folder for name, folder in folders.items() if _is_full(Path(folder))}
    if not full or _is_full(spare):
        return {}
    return {name: f"{spare}/{folder.lstrip('/')}" for name, folder in full.items()}


def second_root(environ: Mapping[str, str]) -> dict[str, str]:
    """DeepGEMM takes a list of caches, and goes on to the next if the volume has filled since the start.

    The folder is new for each start, so it holds nothing that a power cut has damaged.
    """
    spare = Path(environ.get("TMPDIR") or "/tmp", f"kiln-deepgemm-{uuid.uuid4().hex}")
    return {"DG_JIT_CACHE_DIR": ":".join(filter(None, [environ["DG_JIT_CACHE_DIR"], str(spare)]))}


def _is_full(folder: Path) -> bool:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=folder, buffering=0) as file:
            file.write(b"0")  # a quota shows only now
        return shutil.disk_usage(folder).free < _ROOM
    except OSError as error:
        return error.errno in (errno.ENOSPC, errno.EDQUOT)


def prepare(image_id: str, environ: Mapping[str, str]) -> None:
    for name, default in cache_environment(image_id).items():
        folder = Path(environ.get(name) or default)
        # Nothing that the profile loads writes to a HOME that the site has chosen.
        if name == "HOME" and str(folder) != default:
            continue
        try:
            folder.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=folder).close()
        except OSError as error:
            raise KilnError(
                f"user {os.getuid()} cannot write {folder} ({name}): {error.strerror}. Mount a volume that "
                f"this user can write at {CACHE}, as in `-v kiln-cache:{CACHE}`; on Kubernetes set fsGroup."
            ) from error
        if os.statvfs(folder).f_flag & os.ST_NOEXEC:
            raise KilnError(
                f"{folder} ({name}) is mounted noexec, so compiled kernels cannot load from it. "
                f"Use a volume, or `--tmpfs {CACHE}:exec`."
            )
