"""What each kind of change to the pinned sources compiles, or why it stops the build. Nothing is compiled."""

import functools
import json
import sys
from pathlib import Path

import pytest

from kiln.build.nvcc.csrc import changes, configure, plan
from kiln.build.setup import nix
from kiln.errors import KilnError
from tests.support.fork import Fork

ARM = 'lib: (lib.mkArm {{ name = "plan"; target = "{}"; overlays = [ (_: _: {{ compileCsrc = true; }}) ]; }})'
HOPPER, BLACKWELL = "glm-5.2-4xh200", "glm-5.2-4xb200"
BINDINGS = "torch_bindings.cpp"
MARLIN = "moe/marlin_moe_wna16/sm80_kernel_bfloat16_fe2m1f_bfloat16.cu"


@pytest.fixture(scope="module")
def upstream(flake, tmp_path_factory):
    """upstream(target) is the step that configures the unpatched sources: its spec, and its output."""

    @functools.cache
    def build(target):
        step = f"lib: builtins.elemAt (({ARM.format(target)}) lib).gpu.csrc.planners 1"
        derivation, spec = flake.evaluate("lib", f"lib: with ({step}) lib; [ drvPath spec ]")
        link = tmp_path_factory.mktemp("upstream") / "result"
        inputs = nix.run("nix-store", "--query", "--references", derivation).split()
        built = flake.realise([derivation, *(path for path in inputs if path.endswith(".drv"))], link)
        return json.loads(spec), built[0]

    return build


@pytest.fixture(scope="module")
def repository(flake, tmp_path_factory):
    return Fork.of(flake, tmp_path_factory.mktemp("fork"))


@pytest.fixture
def fork(repository):
    repository.git("reset", "--quiet", "--hard", "upstream")
    return repository


@pytest.fixture
def planned(fork, upstream, flake, tmp_path, monkeypatch):
    """Run the build's own steps on the fork, in this process, where they share what they have read."""
    monkeypatch.setattr(sys, "path", [*sys.path])

    def run(target=HOPPER, skip=()):
        spec, old = upstream(target)
        work = tmp_path / str(len(list(tmp_path.iterdir())))
        work.mkdir()
        monkeypatch.chdir(work)
        fork.commit("change")
        Path("fork.patch").write_bytes(fork.git("diff", "upstream"))
        changes.build(spec | {"patches": [{"name": "fork.patch", "path": "fork.patch"}]}, work / "changes")
        configure.build(spec | {"changes": work / "changes"}, work / "new")
        types = " ".join(map(json.dumps, spec["marlinTypes"]))
        units = f"import {flake.root}/nix/nvcc/marlin-units.nix [ {types} ]"
        marlin = json.loads(nix.run("nix-instantiate", "--eval", "--strict", "--json", "--expr", units))
        sides = {"old": old, "new": work / "new", "changes": work / "changes"}
        plan.build(
            spec | sides | {"skip": skip, "marlin": marlin if spec["marlinTypes"] else []}, work / "plan"
        )
        record = json.loads((work / "plan/report/record.json").read_bytes())["csrc"]
        return record | {"units": {path.removeprefix("csrc/"): own for path, own in record["units"].items()}}

    return run


def touch(fork, path):
    fork.write(path, (fork.root / path).read_text() + "\n#define FORK 1\n")


def test_the_whole_fork_compiles_only_what_it_changes(fork, planned):
    fork.change_everything()
    found = planned()
    assert set(found["units"]) == {
        "dsv3_fused_a_gemm.cu",
        "muse_spark_mul_tanh_soft_cap_kernel.cu",
        "quantization/awq/gemm_kernels.cu",
        "fork_offset.cu",
        BINDINGS,
        MARLIN,
    }
    assert "-gencode=arch=compute_90a,code=sm_90a" in found["units"]["dsv3_fused_a_gemm.cu"]


def test_another_target_has_its_own_architecture_and_upstreams_marlin(fork, planned):
    fork.new_shape()
    fork.marlin_reduction()
    units = planned(BLACKWELL)["units"]
    assert "-gencode=arch=compute_100f,code=sm_100f" in units.pop("dsv3_fused_a_gemm.cu")
    assert {MARLIN, "moe/marlin_moe_wna16/ops.cu"} < set(units)
    assert {
        path for path, flags in units.items() if "-gencode=arch=compute_100,code=sm_100" not in flags
    } == set()


def test_callers_and_what_they_call_come_along(fork, planned):
    touch(fork, "csrc/quantization/w8a8/cutlass/c3x/scaled_mm_sm90_fp8.cu")
    touch(fork, "csrc/moe/moe_wna16_utils.h")
    found = planned()
    names = {Path(path).name for path in found["units"]}
    assert {"scaled_mm_c3x_sm90.cu", "scaled_mm_entry.cu", "scaled_mm_sm90_int8.cu", "moe_wna16.cu"} < names
    assert not any("sm100" in name for name in names)
    assert {"_C::cutlass_scaled_mm", "_moe_C::moe_wna16_gemm"} < set(found["operators"])
    assert "_C::rms_norm" not in found["operators"]


def test_flags_from_cmakelists_reach_only_the_units_that_they_affect(fork, planned):
    fork.add_after("csrc/sampler.cu", "\n", "#ifdef FORK_SAMPLER\nint fork_sampler;\n#endif\n")
    text = (fork.root / "CMakeLists.txt").read_text()
    text += "target_compile_definitions(_C_stable_libtorch PRIVATE FORK_SAMPLER=1)\n"
    text += "set_property(SOURCE csrc/dsv3_fused_a_gemm.cu APPEND PROPERTY COMPILE_OPTIONS --use_fast_math)\n"
    fork.write("CMakeLists.txt", text)
    fork.add_after(
        "csrc/torch_utils.h", "#pragma once\n", "// A comment, in a header that most units include.\n"
    )
    units = planned()["units"]
    assert set(units) == {"sampler.cu", "dsv3_fused_a_gemm.cu", BINDINGS}
    assert "-DFORK_SAMPLER=1" in units["sampler.cu"]
    assert "--use_fast_math" in units["dsv3_fused_a_gemm.cu"]


def test_a_renamed_unit_and_a_new_argument_of_marlin_are_followed(fork, planned):
    fork.git("mv", "csrc/sampler.cu", "csrc/sampling.cu")
    fork.edit("CMakeLists.txt", "csrc/sampler.cu", "csrc/sampling.cu")
    fork.add_after("csrc/moe/torch_bindings.cpp", '"moe_wna16_marlin_gemm(', "int extra, ")
    assert {"sampling.cu", BINDINGS, "schemas.cpp"} < set(planned()["units"])


def test_what_is_skipped_is_recorded(fork, planned):
    touch(fork, "csrc/quantization/marlin/dequant.h")
    touch(fork, "csrc/kimi_k3/attn_res_kernel.cu")
    found = planned(skip=["csrc/kimi_k3/", "csrc/quantization/marlin"])
    assert set(found["units"]) == {MARLIN}
    assert {
        "csrc/kimi_k3/attn_res_kernel.cu",
        "csrc/quantization/marlin/sm80_kernel_float16_u4_float16.cu",
    } < set(found["skipped"])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            lambda fork: fork.write("csrc/new.cu", "int x;\n"),
            "csrc/new.cu is changed, but .* List it in CMakeLists",
        ),
        (lambda fork: touch(fork, "csrc/kimi_k3/attn_res_kernel.cu"), "attn_res_kernel.cu .* on this GPU"),
        (lambda fork: touch(fork, "cmake/external_projects/flashmla.cmake"), "flashmla.cmake is changed"),
        (lambda fork: touch(fork, "csrc/spinloop.cpp"), "csrc/spinloop.cpp changes vllm.spinloop"),
        (
            lambda fork: touch(fork, "csrc/quantization/machete/machete_mainloop.cuh"),
            "machete_mainloop.cuh changes the kernels",
        ),
        (
            lambda fork: fork.git("rm", "-q", "csrc/sampler.cu"),
            "compiles csrc/sampler.cu, and csrc/ has no such",
        ),
        (
            lambda fork: fork.edit("CMakeLists.txt", 'REVISION "v', 'REVISION "v1'),
            "CMakeLists.txt changes fetchcontent",
        ),
        (
            lambda fork: fork.add_after(f"csrc/{BINDINGS}", '"awq_dequantize(', "int extra, "),
            f"csrc/{BINDINGS} changes or removes the schema of _C::awq_dequantize",
        ),
        (
            lambda fork: fork.edit("csrc/dsv3_fused_a_gemm.cu", "m.impl(", "// m.impl("),
            "dsv3_fused_a_gemm.cu removes a binding of _C::dsv3_fused_a_gemm",
        ),
    ],
    ids=["unlisted", "other-gpu", "external", "module", "machete", "deleted", "cutlass", "schema", "binding"],
)
def test_a_change_that_cannot_reach_the_code_that_runs_names_its_file(fork, planned, change, message):
    change(fork)
    with pytest.raises(KilnError, match=message):
        planned()
