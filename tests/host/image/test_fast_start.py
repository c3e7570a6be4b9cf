"""The image with precompiled kernels, whose real server runs here on GPUs that launch nothing."""

import json
import shutil
from pathlib import Path

import pytest

from kiln.build import gpucode
from kiln.build.gpucode.listing import PRECOMPILED
from kiln.build.setup import nix
from kiln.cli import _building
from kiln_vllm.jit import kernel_list
from tests.host.image.scripts import CONFINED, last_json
from tests.support.commands import kiln

TESTS = Path(__file__).parents[2]
LIST = TESTS.parent / "targets/glm-5.2-4xh200.kernels.json"
ARM = "default"
EDITED = "vllm/v1/worker/gpu/buffer_utils.py"
EDIT = f"--- a/{EDITED}\n+++ b/{EDITED}\n@@ -403,0 +404 @@\n+    row_ptr += 1\n"


@pytest.fixture
def on_hollow_gpus(run_in_image, tmp_path):
    shutil.copyfile(LIST, tmp_path / "list.json")
    tmp_path.chmod(0o777)
    options = [*CONFINED, "--shm-size=2g", "--env=PYTHONPATH=/kiln", f"--volume={TESTS}:/kiln/tests:ro"]
    options += [f"--volume={tmp_path}:/out"]

    def run(ranks, *command, env=()):
        hollow = ["python3", "-m", "kiln_vllm.hollow_gpu", "/tmp/hollow", str(ranks)]
        return run_in_image(
            ARM, arguments=[*hollow, *command], options=[*options, *(f"--env={each}" for each in env)]
        )

    return run


def test_four_ranks_start_from_an_empty_cache_and_serve_with_no_compiler(on_hollow_gpus, tmp_path):
    """A vLLM or a patch that needs another kernel fails this, with that kernel's name."""
    command = ["kiln-list-kernels", "/out/list.json", "MODEL", "--kv-offloading-size=0.1"]
    done = on_hollow_gpus(4, *command, env=["KILN_STRICT_KERNELS=1"])
    in_use, *_ = done.stdout.split()
    assert int(in_use) > 100
    assert (tmp_path / "list.json").read_text() == LIST.read_text()


def test_a_strict_server_that_lacks_a_kernel_ends_with_its_name(on_hollow_gpus):
    told = last_json(on_hollow_gpus(1, "python3", "/checks/ask_for_unlisted.py", "MODEL"))
    assert "Triton's _topk_log_softmax_kernel is not in the image" in told


def test_a_server_on_hold_gets_ready_but_starts_no_engine_until_its_turn(on_hollow_gpus):
    logs = last_json(on_hollow_gpus(1, "python3", "/checks/start_on_hold.py", "MODEL"))
    assert "Resolved architecture" in logs["waiting"]
    assert logs["waiting"].endswith("waiting for the GPUs\n")
    assert "EngineCore" not in logs["waiting"]
    assert "EngineCore" in logs["serving"]
    # vLLM falls back to that method if its first process has started CUDA, which takes GPU memory.
    assert "spawn" not in logs["serving"]


def test_a_precompiled_kernel_is_the_one_that_a_server_would_make_and_others_are_told(on_hollow_gpus):
    done = on_hollow_gpus(1, "python3", "/checks/compile_beside.py", "/out/list.json")
    found = last_json(done)
    assert found["here"] == found["shipped"]
    assert done.stderr.count("Compiling a kernel that is not in the image: Triton's _apply_write_kernel") == 1
    assert found["refusal"].startswith("Triton's _apply_write_kernel is not in the image for this shape")


def test_every_listed_variant_has_a_hash_that_the_doctor_holds_to_the_file(image, run_in_image, tmp_path):
    kernels = json.loads((image(ARM) / "kernels.json").read_bytes())["libraries"][f"/{PRECOMPILED}"][
        "kernels"
    ]
    assert kernels.keys() == {each.label for each in kernel_list.read([LIST])}

    def doctor(*options):
        done = run_in_image(ARM, arguments=["kiln-doctor", "--json"], options=options, check=False)
        return json.loads(done.stdout)["checks"]["precompiled"]

    assert doctor()["detail"].startswith(f"{len(kernels)} kernels hash to ")
    (tmp_path / "other").touch()
    assert doctor(f"--volume={tmp_path / 'other'}:/{PRECOMPILED}:ro")["status"] == "fail"


def test_a_patch_edit_compiles_no_kernel_again(flake):
    """Arms differ by their patches, so they show what an edit would."""
    arms = ("control", "default+marlin-atomic+draft-nvfp4")
    assert len({flake.derivation(arm, "precompiled.compiled") for arm in arms}) == 1


def test_a_patch_to_a_kernel_is_compiled_or_named(flake, built, tmp_path, capsys):
    def build(precompile, part):
        overlay = f"""final: prev: {{
          patches = prev.patches ++ [ (builtins.toFile "edit.patch" {json.dumps(EDIT)}) ];
          precompile = prev.precompile // {precompile};
        }}"""
        chain = f"[ overlays.control ({overlay}) ]"
        arm = f'lib.mkArm {{ name = "edited"; overlays = {chain}; }}'
        expression = f'with builtins.getFlake "{flake.url}"; ({arm}).{part}'
        nix.run("nix", "build", "--impure", "--out-link", tmp_path / "result", "--expr", expression)
        return tmp_path / "result"

    _building.warn_of_compiling(layout := build("{ }", "image"))
    assert f"a patch changes {EDITED}, so its kernels will compile" in capsys.readouterr().err
    assert f"not precompiled {EDITED}" in " ".join(kiln("inspect", layout).out.split())

    sample = json.dumps((TESTS / "samples/kernel-list-1.json").read_text())
    only_that = f'{{ patched = true; lists = [ (builtins.toFile "list.json" {sample}) ]; }}'
    edited = build(only_that, "precompiled.compiled")
    before, after = (
        gpucode.scan(folder / "kernels.zip")["kernels"]
        for folder in (built(ARM, "precompiled.compiled"), edited)
    )
    changed = {label.partition("-")[0] for label in after if after[label] != before[label]}
    assert changed == {"_apply_write_kernel"}
