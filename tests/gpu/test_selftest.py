"""kiln-selftest on each published shape of checkpoint, and on a server that is not as its profile says."""

import json
import os
import subprocess

import pytest

from kiln_vllm.selftest.server import FIXED_CACHE
from kiln_vllm.small_glm.design import SHAPES


@pytest.fixture
def selftest(tmp_path):
    def run(*options, **env):
        command = ["kiln-selftest", "--json", f"--scratch={tmp_path}", *options, "--", *FIXED_CACHE]
        done = subprocess.run(command, env=os.environ | env, stdout=subprocess.PIPE)
        report = json.loads(done.stdout)
        print(json.dumps(report, indent=1))
        assert done.returncode == (0 if report["ok"] else 1)
        assert [path.name for path in tmp_path.iterdir()] == ["kiln-selftest.log"]
        failed = {
            name: check["detail"] for name, check in report["checks"].items() if check["status"] == "fail"
        }
        assert failed or {"backends", "drafts", "thinking", "tool-call", "numbers"} <= report["checks"].keys()
        return failed

    return run


@pytest.mark.parametrize("shape", SHAPES)
def test_each_shape_serves_and_agrees_with_float32(selftest, shape):
    assert selftest(f"--shape={shape}", "-tp=1") == {}


def test_the_published_shape_does_so_on_four_ranks(selftest):
    assert selftest("-tp=4") == {}


def test_a_server_on_the_stock_gemms_fails(selftest):
    failed = selftest("-tp=1", VLLM_GLM52_SM90_FUSED_A_GEMM="0")
    assert list(failed) == ["backends"]
    assert "VLLM_GLM52_SM90_FUSED_A_GEMM" in failed["backends"]
