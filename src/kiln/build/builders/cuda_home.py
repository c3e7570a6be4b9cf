"""/usr/local/cuda.

The wheels hold CUDA under site-packages, with no lib64, no stubs and no unversioned library names.
FlashInfer, DeepGEMM and torch all expect the layout of NVIDIA's own installer, so links provide it.
lib64 is on the loader's path, so each of NVIDIA's libraries opens by its bare name.
"""

import json
import re
import shutil
import zipfile
from pathlib import Path
from typing import Any

from rattler.package_streaming import extract

from kiln.build.builders.places import SITE_PACKAGES
from kiln_vllm.environment import CUDA_HOME

_WHEEL_ROOT = "nvidia/cu13"
_FROM_CONDA = {f"bin/{name}": f"/usr/bin/{name}" for name in ("cuobjdump", "nvdisasm")}


def cuda_links(members: list[str]) -> dict[str, str]:
    """Link names under CUDA_HOME, and their targets, for these paths in wheels."""
    root = f"/{SITE_PACKAGES}/{_WHEEL_ROOT}"
    links = {"include": f"{root}/include", "nvvm": f"{root}/nvvm", "lib": "lib64", **_FROM_CONDA}
    for member in sorted(members):
        # cuDNN, NCCL, NVSHMEM and cuSPARSELt each have a folder of their own beside the toolkit's.
        if not (place := re.fullmatch(r"(nvidia/[^/]+)/(bin|lib)/([^/]+)(/.*)?", member)):
            continue
        package, folder, name, _ = place.groups()
        target = f"/{SITE_PACKAGES}/{package}/{folder}/{name}"
        if folder == "bin" and package == _WHEEL_ROOT:
            links[f"bin/{name}"] = target
        elif folder == "lib" and (package == _WHEEL_ROOT or ".so" in name):
            links[f"lib64/{name}"] = target
            if ".so." in name:
                links.setdefault(f"lib64/{name.partition('.so.')[0]}.so", name)
    return links


def _add_stub(pin: dict[str, str], cuda: Path) -> dict[str, str]:
    """For linking only: it is in no folder that the loader searches, and has no libcuda.so.1 name."""
    package = Path("stub").absolute()
    extract(Path(pin["path"]), package)
    (cuda / "lib64/stubs").mkdir()
    shutil.copy(package / "targets/x86_64-linux/lib/stubs/libcuda.so", cuda / "lib64/stubs")
    about = json.loads((package / "info/index.json").read_bytes())
    return {key: (pin | about)[key] for key in ("kind", "name", "version", "license", "file", "sha256")}


def build(spec: dict[str, Any], out: Path) -> None:
    members = []
    for wheel in spec["wheels"]:
        with zipfile.ZipFile(wheel) as archive:
            members += archive.namelist()
    cuda = out / "root" / CUDA_HOME.lstrip("/")
    for name, target in cuda_links(members).items():
        (cuda / name).parent.mkdir(parents=True, exist_ok=True)
        (cuda / name).symlink_to(target)
    (out / "packages.json").write_text(json.dumps([_add_stub(spec["stub"], cuda)]))
