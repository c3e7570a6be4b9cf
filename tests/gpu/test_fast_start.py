"""The image from an empty cache, with every compiler refused."""

import os
import subprocess

import pytest

from kiln.formats.jit_log import COMPILING
from kiln.formats.server_log import PRECOMPILING_PATCH
from kiln_vllm import facts
from kiln_vllm.selftest.server import FIXED_CACHE

pytestmark = pytest.mark.skipif(
    PRECOMPILING_PATCH not in facts.read().patches, reason="this image has no precompiled kernels"
)


@pytest.mark.parametrize("ranks", [1, 4])
def test_the_selftest_passes_on_precompiled_kernels_alone(ranks, tmp_path):
    caches = {
        name: str(tmp_path / name) for name in ("DG_JIT_CACHE_DIR", "TRITON_CACHE_DIR", "VLLM_CACHE_ROOT")
    }
    command = ["kiln-selftest", f"--scratch={tmp_path}", f"-tp={ranks}", "--", *FIXED_CACHE]
    env = {**os.environ, **caches, "KILN_STRICT_KERNELS": "1"}
    assert subprocess.run(command, env=env).returncode == 0
    assert COMPILING not in (tmp_path / "kiln-selftest.log").read_text()
    assert not list(tmp_path.glob("TRITON_CACHE_DIR/*/*.ptx"))
