"""What is built does not depend on the CPU that builds it."""

import subprocess
from pathlib import Path

import pytest

from kiln.build import flake as flakes
from kiln.build import other_cpu, places, rebuild
from kiln.build.setup import nix
from kiln.errors import KilnError
from tests.host.build.checkout import Checkout
from tests.host.image.scripts import SITE_PACKAGES

# A layer with one module, which says whether its builder had AVX.
LOOKS_AT_THE_CPU = """
import ctypes
from kiln.build.builders.layer import writing

def build(spec, out):
    first_leaf = ctypes.CDLL(None)["__x86_get_cpuid_feature_leaf"]
    first_leaf.restype = ctypes.POINTER(ctypes.c_uint * 4)
    with writing("mine", out) as layer:
        layer.file("usr/lib/python3.12/mine.py", b"avx = %d" % (first_leaf(0).contents[2] >> 28 & 1))
"""


def test_cutedsls_own_export_follows_the_cpu_and_kilns_does_not(built, tmp_path):
    """This machine's CPU has AVX, and the emulated one has not."""
    root = built("default", "baseTree")
    site = root / SITE_PACKAGES.lstrip("/")
    packages = [places.flake() / "src", site / "nvidia_cutlass_dsl/dsl_packages"]
    env = {
        "PYTHONPATH": ":".join(map(str, packages)),
        "PYTHONDONTWRITEBYTECODE": "1",
        "CUTE_DSL_ARCH": "sm_90a",
        "HOME": str(tmp_path),
        "USER": "kiln",
    }
    python = [root / "usr/lib64/ld-linux-x86-64.so.2", "--library-path", f"{root}/usr/lib64:{root}/usr/lib"]
    python += [root / "usr/bin/python3", Path(__file__).with_name("export_small_kernel.py")]
    hashes = [
        subprocess.check_output([*emulator, *python], cwd=tmp_path, env=env).split()
        for emulator in ([], [other_cpu.qemu(), "-cpu", other_cpu.CPU])
    ]
    own, kilns = map(set, zip(*hashes, strict=True))
    assert (len(own), len(kilns)) == (2, 1)


def test_a_layer_is_the_same_on_another_cpu(flake, image):
    image()
    steps = rebuild.steps(flake.derivation("default"), *flake.locks)
    assert other_cpu.again([each for each in steps if rebuild.name(each) == "layer-runtime"]) == [
        "layer-runtime"
    ]


def test_a_users_own_derivation_has_only_its_flags_checked():
    def again(flags):
        own = (
            f'derivation {{ name = "own"; system = "x86_64-linux"; builder = "/none"; CFLAGS = "{flags}"; }}'
        )
        return other_cpu.again(nix.run("nix-instantiate", "--expr", own).split())

    assert again("-O2") == []
    with pytest.raises(KilnError, match="own is compiled with -march=native"):
        again("-march=native")


def test_a_step_that_follows_the_cpu_is_named(flake, tmp_path):
    checkout = Checkout(flake, tmp_path / "checkout")
    (checkout.root / "src/kiln/build/builders/tree_layer.py").write_text(LOOKS_AT_THE_CPU)
    source = flakes.Flake(checkout.root)

    def again(spec):
        run = f'run {{ name = "mine"; program = "kiln.build.builders.tree_layer"; spec = {spec}; }}'
        source.realise([step := source.derivation("default", run)])
        other_cpu.again([step])

    with pytest.raises(KilnError, match=r"mine depends on the builder's CPU: .*mine\.py differs"):
        again("{ }")
    with pytest.raises(KilnError, match="mine is compiled with -march=native"):
        again('{ flags = [ "-Xcompiler=-march=native" ]; }')
