"""NVIDIA's forward-compatibility libraries, which let CUDA 13 run over an older data-centre driver.

They are in no folder that the loader searches, nor in /usr/local/cuda/compat, where NVIDIA's container
toolkit would switch them on unasked. The opt-in is vLLM's own variable.
"""

from collections.abc import Mapping
from pathlib import Path

from kiln.errors import KilnError
from kiln_vllm.doctor.nvidia import CallError, Driver
from kiln_vllm.environment import CUDA

FOLDER = "/usr/cuda-compat"
SWITCH = "VLLM_ENABLE_CUDA_COMPATIBILITY"
_OWN_FOLDER = "VLLM_CUDA_COMPATIBILITY_PATH"
_OLDEST = (12, 2)  # driver 535


def is_asked_for(environ: Mapping[str, str]) -> bool:
    return environ.get(SWITCH, "").strip().lower() in ("1", "true")


def driver_version(environ: Mapping[str, str]) -> tuple[int, int] | None:
    """The CUDA version of the driver that a program with this environment would load."""
    files = (Path(folder, "libcuda.so.1") for folder in environ["LD_LIBRARY_PATH"].split(":"))
    try:
        return Driver(str(next(filter(Path.exists, files), "libcuda.so.1"))).cuda_version()
    except (OSError, CallError):
        return None


def applied(environ: Mapping[str, str]) -> dict[str, str]:
    """The environment with the libraries first, if they are asked for and the host's driver needs them."""
    folders = environ["LD_LIBRARY_PATH"].split(":")
    if is_asked_for(environ):
        own = environ.get(_OWN_FOLDER)
        if own and Path(own).is_dir():
            folders.insert(0, own)
        elif (version := driver_version(environ)) and _OLDEST <= version < CUDA:
            folders.insert(0, FOLDER)
    return {**environ, "LD_LIBRARY_PATH": ":".join(dict.fromkeys(folders))}


def is_in_use(environ: Mapping[str, str]) -> bool:
    return environ["LD_LIBRARY_PATH"].split(":")[0] in (FOLDER, environ.get(_OWN_FOLDER))


def mend(version: tuple[int, int], upgrade: str) -> str:
    """What a site whose driver has only CUDA `version` can do, besides the `upgrade`."""
    if version < _OLDEST:
        return upgrade
    return f"{upgrade} Or, on a data-centre GPU, set {SWITCH}=1 to use the image's forward compatibility."


def require_driver(environ: Mapping[str, str]) -> None:
    """Refuse at once what torch would report a minute later."""
    if not is_in_use(environ) and (version := driver_version(environ)) and version < CUDA:
        raise KilnError(
            f"the host's driver supports CUDA {version[0]}.{version[1]}, and the image needs "
            f"{CUDA[0]}.{CUDA[1]}. {mend(version, 'Upgrade the driver.')}"
        )
