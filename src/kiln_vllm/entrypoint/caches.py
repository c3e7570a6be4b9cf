"""Make sure that the server's caches have a place: the compilers', and the KV cache's copy."""

import os
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path

from kiln.errors import KilnError
from kiln_vllm.environment import CACHE, cache_environment


def require_shared_memory(gib: int, folder: Path = Path("/dev/shm")) -> None:
    """For a copy of the KV cache. vLLM would find out only after it has loaded the weights."""
    if gib and (free := shutil.disk_usage(folder).free) < gib << 30:
        raise KilnError(
            f"--kv-offloading-size needs {gib} GiB of {folder}, which has {free / (1 << 30):.1f}. "
            f"Use `--shm-size {gib + 16}g`, which kiln renders if the pin's --serve-args has that flag."
        )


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
