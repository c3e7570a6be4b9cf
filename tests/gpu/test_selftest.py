"""kiln-selftest on each published shape of checkpoint, on a site's own, and on servers that are wrong."""

import json
import os
import subprocess

import pytest

from kiln.formats.jit_log import COMPILING
from kiln.formats.server_log import PRECOMPILING_PATCH
from kiln_vllm import facts
from kiln_vllm.selftest.server import FIXED_CACHE
from kiln_vllm.small_glm.design import SHAPES
from tests.gpu.support.gpu_server import ROOT, small_glm, strict

ALWAYS = {"backends", "norms", "indexer", "attention", "router", "experts", "ranges", "numbers"}
# Its last two layers are left out, and the MTP layer gets another number.
SITE = {"layers": 7, "dense_layers": 3}


@pytest.fixture
def selftest(tmp_path_factory):
    scratch = tmp_path_factory.mktemp("scratch")

    def run(*options, flags=(), **env):
        command = ["kiln-selftest", "--json", f"--scratch={scratch}", *options, "--", *FIXED_CACHE, *flags]
        done = subprocess.run(command, env=os.environ | env, stdout=subprocess.PIPE)
        report = json.loads(done.stdout)
        print(json.dumps(report, indent=1))
        assert done.returncode == (0 if report["ok"] else 1)
        assert [path.name for path in scratch.iterdir()] == ["kiln-selftest.log"]
        failed = {name: each["detail"] for name, each in report["checks"].items() if each["status"] == "fail"}
        assert failed or report["checks"].keys() >= ALWAYS
        assert (
            "KILN_STRICT_KERNELS" not in env or COMPILING not in (scratch / "kiln-selftest.log").read_text()
        )
        return failed

    return run


@pytest.fixture
def precompiled(tmp_path):
    yield strict(tmp_path) if PRECOMPILING_PATCH in facts.read().patches else {}
    assert not list(tmp_path.glob("TRITON_CACHE_DIR/*/*.ptx"))


@pytest.mark.parametrize("ranks", [1, 4])
def test_the_published_shape_passes_on_precompiled_kernels_alone(selftest, precompiled, ranks):
    assert selftest(f"-tp={ranks}", **precompiled) == {}


@pytest.mark.parametrize("shape", [shape for shape in SHAPES if shape != "nvfp4"])
def test_each_other_shape_serves_and_agrees_with_float32(selftest, shape):
    assert selftest(f"--shape={shape}", "-tp=1") == {}


@pytest.mark.parametrize("ranks", [1, 4])
def test_a_sites_checkpoint_passes_and_is_left_as_it_was(selftest, precompiled, ranks):
    model = small_glm(1, **SITE) if ranks == 1 else small_glm(4)
    before = {path: path.stat().st_mtime_ns for path in [model, *model.iterdir()]}
    assert selftest(f"--model={model}", f"-tp={ranks}", **precompiled) == {}
    assert before == {path: path.stat().st_mtime_ns for path in [model, *model.iterdir()]}


@pytest.mark.parametrize("weights", ["random", "site"])
@pytest.mark.parametrize(("fault", "part"), [("OldRouter", "router"), ("WrongIndexer", "indexer")])
def test_the_part_that_is_off_is_named(selftest, fault, part, weights):
    model = [f"--model={small_glm(1, **SITE)}"] if weights == "site" else []
    failed = selftest(
        "-tp=1", *model, flags=[f"--worker-cls=tests.gpu.support.faults.{fault}"], PYTHONPATH=ROOT
    )
    assert failed.keys() - {"numbers"} == {part}


def test_a_server_on_the_stock_gemms_fails(selftest):
    failed = selftest("-tp=1", VLLM_GLM52_SM90_FUSED_A_GEMM="0")
    assert list(failed) == ["backends"]
    assert "decode-gemm" in failed["backends"]
