"""Check that the base layers agree with each other, and read the versions of what they hold."""

import json
import re
import zipfile
from pathlib import Path
from typing import Any

from kiln.build.builders.conflicts import conflict
from kiln.errors import KilnError
from kiln.system import programs

_COMMIT = r"commit_id = .g(\w+)"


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


def _find(pattern: str, text: str, what: str) -> str:
    if not (match := re.search(pattern, text)):
        raise KilnError(f"cannot read the version of {what} from: {text[:200]!r}")
    return match[1]


def _member(wheel: str, ending: str) -> bytes:
    with zipfile.ZipFile(wheel) as archive:
        for name in archive.namelist():
            if name.endswith(ending):
                return archive.read(name)
    raise KilnError(f"{wheel} has no {ending}")


def _wheel(wheels: dict[str, str], name: str) -> str:
    if name not in wheels:
        raise KilnError(f"nix/locks/wheels.json has no {name}; kiln needs a vLLM that is built for CUDA 13")
    return wheels[name]


def _commits(wheel: str, source: str | None) -> dict[str, str]:
    """A wheel of one's own may state no commit, or another than the source that Marlin is compiled from."""
    stated = _member(wheel, "vllm/_version.py").decode()
    if not source:
        return {"vllm_commit": _find(_COMMIT, stated, "vLLM")}
    built = re.search(_COMMIT, stated)
    return {"vllm_commit": built[1] if built else source, "vllm_source_commit": source}


def _versions(spec: dict[str, Any]) -> dict[str, str]:
    usr = Path(spec["system"], "usr")

    def ask(program: Path, flag: str) -> str:
        loader: list[str | Path] = [
            usr / "lib64/ld-linux-x86-64.so.2",
            "--library-path",
            f"{usr}/lib64:{usr}/lib",
        ]
        return programs.run([*loader, program, flag], timeout=None).output

    wheels = spec["wheels"]
    nvcc = Path("nvcc").absolute()
    nvcc.write_bytes(_member(_wheel(wheels, "nvidia-cuda-nvcc"), "/bin/nvcc"))
    runtime = _member(_wheel(wheels, "nvidia-cuda-runtime"), "/cuda_runtime_api.h").decode()
    cuda = int(_find(r"#define CUDART_VERSION +(\d+)", runtime, "CUDA"))
    abouts = [json.loads(Path(layer, "layer.json").read_bytes()) for layer in spec["layers"]]
    installed = {each["name"]: each["version"] for about in abouts for each in about["packages"]}
    return {
        "vllm": installed["vllm"],
        **_commits(wheels["vllm"], spec["sourceCommit"]),
        "torch": installed["torch"],
        "cuda": f"{cuda // 1000}.{cuda % 1000 // 10}",
        "flashinfer": installed["flashinfer-python"],
        "python": _find(r"Python (\S+)", ask(usr / "bin/python3", "--version"), "Python"),
        "nvcc": _find(r", V([\d.]+)", ask(nvcc, "--version"), "nvcc"),
        "gcc": _find(r"([\d.]+)", ask(usr / "bin/gcc", "-dumpfullversion"), "gcc"),
    }


def build(spec: dict[str, Any], out: Path) -> None:
    check_overlap([Path(layer) for layer in spec["layers"]])
    out.mkdir()
    (out / "record.json").write_text(json.dumps({"versions": _versions(spec)}))
