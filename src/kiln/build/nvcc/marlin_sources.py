"""Take Marlin's sources out of vLLM's sdist and generate the units that kiln compiles for sm_90."""

import re
import runpy
import sys
import tarfile
from collections.abc import Sequence
from pathlib import Path, PurePosixPath
from typing import Any

from kiln.errors import KilnError

_DENSE = "quantization/marlin"
_MOE = "moe/marlin_moe_wna16"
_WANTED = (_DENSE, _MOE, "core/scalar_type.hpp", "torch_utils.h")
_BINDINGS = {
    "torch_bindings.cpp": ("gptq_marlin_repack", "awq_marlin_repack"),
    "moe/torch_bindings.cpp": ("moe_wna16_marlin_gemm",),
}
_ACTIVATIONS = ("kFloat16", "kBFloat16")


def build(spec: dict[str, Any], out: Path) -> None:
    """`types` are ACTIVATION_WEIGHT pairs as upstream's unit names spell them, such as `bfloat16_fe2m1f`."""
    sys.path.append(spec["jinja"])  # for upstream's generator
    bindings = _extract(Path(spec["sdist"]), out)
    _generate(out, spec["types"])
    (out / "schemas.cpp").write_text(_schemas(bindings))


def _extract(sdist: Path, out: Path) -> dict[str, str]:
    """The binding files stay out of `out`, so that upstream's other operators are no input of Marlin."""
    bindings = {}
    with tarfile.open(sdist, "r|*") as archive:
        for member in archive:
            parts = PurePosixPath(member.name).parts
            name = "/".join(parts[2:])
            if parts[1:2] != ("csrc",) or ".." in parts or not (file := archive.extractfile(member)):
                continue
            if name in _BINDINGS:
                bindings[name] = file.read().decode()
            elif name.startswith(_WANTED):
                (out / name).parent.mkdir(parents=True, exist_ok=True)
                (out / name).write_bytes(file.read())
    return bindings


def _generate(tree: Path, types: Sequence[str]) -> None:
    script = tree / _DENSE / "generate_kernels.py"
    if not script.is_file():
        raise KilnError(f"vLLM's sdist has no csrc/{_DENSE}/generate_kernels.py: Marlin has moved upstream")
    argv, sys.argv = sys.argv, [str(script), "9.0", str(tree / _MOE)]
    try:
        generator = runpy.run_path(str(script))
    finally:
        sys.argv = argv

    known: dict[str, list[dict[str, Any]]] = {}
    for config in generator["QUANT_CONFIGS"]:
        for activation in config.get("a_type", _ACTIVATIONS):
            name = f"{activation[1:]}_{config['b_type'][1:]}".lower()
            known.setdefault(name, []).append({**config, "a_type": [activation]})
    if unknown := sorted(set(types) - set(known)) or ([] if types else ["an empty list"]):
        raise KilnError(f"marlin.types holds {', '.join(unknown)}; choose from {', '.join(sorted(known))}")

    chosen = [config for name in sorted(set(types)) for config in known[name]]
    generator["QUANT_CONFIGS"][:] = chosen
    generator["generate_new_kernels"]()
    selector = tree / _MOE / "kernel_selector.h"
    selector.write_text(_refusal(chosen, types) + selector.read_text())


def _refusal(chosen: Sequence[dict[str, Any]], types: Sequence[str]) -> str:
    """Without this, a type that was left out is reported as an invalid thread configuration."""
    pairs = sorted({f"(a_type == vllm::{c['a_type'][0]} && b_type == vllm::{c['b_type']})" for c in chosen})
    return (
        f"STD_TORCH_CHECK({' || '.join(pairs)},\n"
        '  "This image has no sm_90 Marlin MoE kernels for ", a_type.str(), " activations with ",\n'
        f'  b_type.str(), " weights; it has {", ".join(sorted(set(types)))}. Add the pair to marlin.types "\n'
        '  "in the overlay and build again, or choose another --moe-backend.");\n'
    )


def _schemas(bindings: dict[str, str]) -> str:
    """Declare upstream's operators again, with upstream's own signatures, in a namespace of ours."""
    lines = ["#include <torch/csrc/stable/library.h>\n", "STABLE_TORCH_LIBRARY(_marlin_sm90, m) {\n"]
    for file, operators in _BINDINGS.items():
        for operator in operators:
            found = re.search(rf'\.def\(\s*("{operator}\([^"]*"(?:\s*"[^"]*")*)', bindings.get(file, ""))
            if not found:
                raise KilnError(f"csrc/{file} in vLLM's sdist no longer declares {operator}")
            lines.append(f"  m.def({found[1]});\n")
    return "".join([*lines, "}\n"])
