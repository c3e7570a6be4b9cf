"""From a fork to an image in two commands. benchmarks/fork.py adds Marlin, which takes minutes to compile."""

import json
import re
import uuid

import pytest

from kiln.build import rebuild
from kiln.build.setup import nix
from tests.host.build.checkout import Checkout
from tests.host.image.scripts import CONFINED, SITE_PACKAGES, last_json
from tests.support.commands import kiln, report
from tests.support.fork import Fork


@pytest.fixture(scope="module")
def fork(flake, tmp_path_factory):
    made = Fork.of(flake, tmp_path_factory.mktemp("fork"))
    made.new_shape()
    made.edited_header()
    made.new_operator()
    made.files_of_every_kind()
    made.git("tag", "ready")
    return made


@pytest.fixture(scope="module")
def checkout(flake, tmp_path_factory):
    return Checkout(flake, tmp_path_factory.mktemp("checkout") / "kiln")


def import_and_build(checkout, fork, link):
    done = checkout.kiln("patch", "import", "mine", "--replace", "--git", fork.root, "upstream..HEAD")
    fork.git("reset", "--quiet", "--hard", "ready")
    assert done.returncode == 0, done.stderr
    return checkout.kiln("build", "mine", "--out-link", link)


@pytest.fixture(scope="module")
def forked(checkout, fork, tmp_path_factory):
    done = import_and_build(checkout, fork, link := tmp_path_factory.mktemp("built") / "result")
    assert done.returncode == 0, done.stderr
    return link


def layers(layout):
    return {
        layer["name"]: layer["digest"]
        for layer in json.loads((layout / "record.json").read_bytes())["layers"]
    }


def test_diff_names_the_changed_kernels(forked, image):
    shown = " ".join(kiln("diff", image("control"), forked).out.split())
    for part in (
        "added fork_offset_kernel",
        "added fused_a_gemm_kernel (2 variants)",
        "changed vllm::awq::dequantize_weights",
    ):
        assert part in shown
    assert "rms_norm" not in shown
    pulled = [layer["name"] for layer in report("diff", image("control"), forked)["pull"]["layers"]]
    assert pulled == ["csrc", "gpu-record", "patches", "profile"]


def test_in_the_image_the_dispatcher_holds_the_forks_code_and_the_files_are_the_forks(forked, podman):
    operators = ["awq_dequantize", "dsv3_fused_a_gemm", "fork_offset", "rms_norm"]
    start = ["run", "--rm", "--network=none", *podman.run_options, *CONFINED, "--entrypoint=python3"]
    found = last_json(podman(*start, podman.load(forked), "/checks/fork_operators.py", *operators))
    ours = [name for name, source in found.pop("bound_in").items() if source.startswith("src/")]
    assert ours == operators[:3]
    assert found == {
        "library": "_C_stable_libtorch.cpython-312-x86_64-linux-gnu.so",
        "importable": ["vllm.fork", "vllm.fork.moving pictures"],
        "bytecode": [],
        "link": ["café.json", {"open": True}],
        "binary": True,
        "executable": True,
    }


def test_the_plan_a_unit_and_the_link_come_out_the_same_again(forked, flake):
    image = (nix.run("nix-store", "--query", "--deriver", forked.resolve())).strip()
    wanted = re.compile(r"csrc-(plan|link_check)|csrc_C_stable_libtorch\.so|fork_offset\.cu\.o")
    steps = [step for step in rebuild.steps(image, *flake.locks) if wanted.fullmatch(rebuild.name(step))]
    assert len(steps) == 4
    rebuild.all_again(steps)


def test_a_python_edit_compiles_and_scans_nothing(forked, checkout, fork, tmp_path):
    # The edit is new in every run, so that the store holds none of its steps from an earlier one.
    fork.edit("vllm/_custom_ops.py", "(values, offset):", f"(values, offset):  # {uuid.uuid4()}")
    fork.git("commit", "--quiet", "--all", "--amend", "--no-edit")
    done = import_and_build(checkout, fork, tmp_path / "result")
    built = set(re.findall(r"building (\S+)", done.stderr)) - {"kiln-inputs"}
    assert built == {"csrc-changes", "features", "layer-patches", "precompiled-sources", "kiln-image-mine"}
    assert [
        name for name, digest in layers(tmp_path / "result").items() if layers(forked)[name] != digest
    ] == [
        "patches",
        "profile",
    ]


def test_a_function_that_a_macro_hides_from_the_plan_is_caught_by_its_symbol(checkout, fork, tmp_path):
    fork.git("reset", "--quiet", "--hard", "upstream")
    macro = "#define NAMED(what) get_device_##what\nint64_t NAMED(attribute)("
    fork.edit("csrc/cuda_utils_kernels.cu", "int64_t get_device_attribute(", macro)
    fork.commit("Name a function with a macro")
    done = import_and_build(checkout, fork, tmp_path / "result")
    assert done.returncode == 1
    assert (
        "cuda_utils_kernels.cu defines get_device_attribute, which csrc/torch_bindings.cpp names"
        in done.stderr
    )


def test_diff_names_the_files_that_an_extra_layer_overwrites(checkout, image):
    (checkout.root / "overlays/site/vllm").mkdir(parents=True)
    for name in ("logger.py", "new.py"):
        (checkout.root / "overlays/site/vllm" / name).write_text("ours = True\n")
    layer = 'final.layer.fromTrees { name = "site"; trees.${final.sitePackages} = ./site; }'
    (checkout.root / "overlays/site.nix").write_text(f"final: prev: {{ extraLayers = [ ({layer}) ]; }}\n")
    checkout.commit()
    checkout.build("site")
    assert list(report("diff", image("control"), checkout.root / "result")["overwrites"]) == [
        f"{SITE_PACKAGES}/vllm/logger.py"
    ]
    shown = kiln("diff", image("control"), checkout.root / "result").out
    assert "from the layer site" in shown
    assert "Unchanged" not in shown
