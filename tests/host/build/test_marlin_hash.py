"""What moves the Marlin hash, in real builds."""

import json

import pytest

from kiln.build.setup import nix
from kiln.errors import KilnError


def derivation(flake, change, part="gpu.report"):
    """A part of an arm with control's patches and one more overlay, whose body is `change`."""
    base = '{ inherit (lib.arm "control") patches; }'
    arm = f'lib.mkArm {{ name = "test"; overlays = [ (_: _: {base}) (final: prev: {change}) ]; }}'
    return flake.evaluate("lib", f"lib: ({arm}).{part}.drvPath")


def marlin(folder):
    return json.loads((folder / "record.json").read_text())["marlin"]


def test_python_patches_neither_compile_nor_move_it(flake, built):
    assert flake.derivation("stock", "gpu.marlin") == flake.derivation("default", "gpu.marlin")
    assert marlin(built("stock", "image")) == marlin(built("default", "image"))


def test_a_flag_that_alters_the_code_moves_it(flake, built, tmp_path):
    change = '{ marlin = prev.marlin // { flags = prev.marlin.flags ++ [ "--Ofast-compile=max" ]; }; }'
    (report,) = flake.realise([derivation(flake, change)], tmp_path / "report")
    before, after = marlin(built("control", "gpu.report")), marlin(report)
    assert after["kernels"] == before["kernels"]
    assert after["sha256"] != before["sha256"]
    assert (
        "--Ofast-compile=max"
        in json.loads((report / "record.json").read_text())["compiler_flags"]["nvcc-marlin"]
    )


def test_compiling_again_gives_the_same_bytes(flake, built):
    """One unit and the link. `kiln reproduce` repeats every derivation."""
    built("control", "gpu.marlin")
    link = flake.derivation("control", "gpu.marlin")
    inputs = nix.run("nix-store", "--query", "--references", link).split()
    (unit,) = [path for path in inputs if path.endswith("gptq_marlin_repack.cu.o.drv")]
    flake.realise([unit])
    assert len(nix.run("nix-store", "--realise", "--check", unit, link).split()) == 2


def test_an_arm_without_the_patch_is_refused(flake):
    with pytest.raises(KilnError, match="lacks the feature marlin-sm90"):
        derivation(flake, "{ patches = [ ]; }")
