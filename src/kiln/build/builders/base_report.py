"""Check that the base layers agree with each other, and read the versions of what they hold."""

import json
import re
import zipfile
from pathlib import Path
from typing import Any

from kiln.build.builders.conflicts import conflict
from kiln.errors import KilnError

_VERSION_FILE = "vllm/_version.py"


def check_overlap(layers: list[Path]) -> None:
    seen: dict[str, tuple[str, str]] = {}
    for layer in layers:
        name = json.loads((layer / "layer.json").read_bytes())["name"]
        owners = json.loads((layer / "owners.json").read_bytes()) if (layer / "owners.json").exists() else {}
        for path, content in json.loads((layer / "files.json").read_bytes()).items():
            if path.endswith(".pyc"):
                continue  # its source is judged instead
            owner = owners.get(path, name)
            first_content, first_owner = seen.setdefault(path, (content, owner))
            if first_content != content:
                raise conflict(path, first_owner, owner)


def _commits(wheel: str, source: str | None) -> dict[str, str]:
    """A wheel of one's own may state no commit, or another than the source that Marlin is compiled from."""
    with zipfile.ZipFile(wheel) as archive:
        stated = archive.read(_VERSION_FILE).decode() if _VERSION_FILE in archive.namelist() else ""
    built = re.search(r"commit_id = .g(\w+)", stated)
    if not (commit := built[1] if built else source):
        raise KilnError(f"{wheel} states no commit in {_VERSION_FILE}")
    return {"vllm_commit": commit, **({"vllm_source_commit": source} if source else {})}


def _versions(spec: dict[str, Any]) -> dict[str, str]:
    abouts = [json.loads(Path(layer, "layer.json").read_bytes()) for layer in spec["layers"]]
    installed = {each["name"]: each["version"] for about in abouts for each in about["packages"]}

    def version(package: str) -> str:
        if package not in installed:
            raise KilnError(f"the image has no {package}; kiln needs a vLLM that is built for CUDA 13")
        return str(installed[package])

    return {
        "vllm": version("vllm"),
        **_commits(spec["vllm"], spec["sourceCommit"]),
        "torch": version("torch"),
        "cuda": ".".join(version("nvidia-cuda-runtime").split(".")[:2]),
        "flashinfer": version("flashinfer-python"),
        "python": version("python"),
        "nvcc": version("nvidia-cuda-nvcc"),
        "gcc": version("gcc_impl_linux-64"),
    }


def build(spec: dict[str, Any], out: Path) -> None:
    check_overlap([Path(layer) for layer in spec["layers"]])
    out.mkdir()
    (out / "record.json").write_text(json.dumps({"versions": _versions(spec)}))
