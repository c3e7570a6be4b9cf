"""The audit trusts the Marlin patch to keep upstream's PTX out of reach on Hopper."""

import ast
import re
from pathlib import Path
from unittest import mock

import pytest
import torch
import vllm
from vllm import _custom_ops as ops
from vllm.model_executor.layers.quantization.utils import marlin_utils
from vllm.scalar_type import scalar_types

from kiln_vllm.features.marlin_sm90 import operators as marlin_sm90

patch = pytest.mark.patch("marlin-moe-sm90")
WEIGHTS = torch.zeros(1, 2, 64, dtype=torch.int32)


@pytest.fixture
def ours(monkeypatch):
    """Take every device for Hopper, and stand in for the sm_90 library."""
    library = mock.Mock()
    library.gptq_marlin_repack.return_value = library.awq_marlin_repack.return_value = torch.tensor(7)
    monkeypatch.setattr(marlin_sm90, "_is_hopper", lambda device: True)
    monkeypatch.setattr(marlin_sm90, "_load", lambda: library)
    return library


@pytest.mark.parametrize(("capability", "hopper"), [((8, 0), False), ((9, 0), True), ((10, 0), False)])
def test_only_hopper_is_rerouted(monkeypatch, capability, hopper):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    assert marlin_sm90._is_hopper.__wrapped__(torch.device("cuda", 0)) is hopper
    assert marlin_sm90.marlin_ops(WEIGHTS, "upstream") == "upstream"


@pytest.mark.parametrize("kind", ["gptq", "awq"])
@pytest.mark.parametrize("name", ["marlin_repack", "marlin_moe_repack"])
def test_repacking_uses_the_sm_90_library(ours, kind, name):
    assert (getattr(ops, f"{kind}_{name}")(WEIGHTS, 16, 64, 4) == 7).all()
    getattr(ours, f"{kind}_marlin_repack").assert_called_once()


@patch
def test_the_moe_gemm_uses_the_sm_90_library(ours):
    result = ops.moe_wna16_marlin_gemm(*[WEIGHTS] * 12, 8, 8, False, scalar_types.float4_e2m1f, *[1] * 6)
    assert result is ours.moe_wna16_marlin_gemm.return_value


def test_dense_float16_is_refused(ours):
    half = torch.zeros(1, dtype=torch.float16)
    with pytest.raises(NotImplementedError, match="--dtype bfloat16"):
        marlin_utils._marlin_gemm(half, *[WEIGHTS] * 6, 0, 1, 1, 1)


@patch
def test_no_other_code_calls_upstreams_marlin():
    root = Path(vllm.__file__).parent
    calls = {
        (str(path.relative_to(root)), ast.unparse(node))
        for path in root.rglob("*.py")
        if re.search(r"ops\.\S*marlin", text := path.read_text())
        for node in ast.walk(ast.parse(text))
        if isinstance(node, ast.Attribute) and "marlin" in node.attr
        if ast.unparse(node).startswith(("torch.ops._C.", "torch.ops._moe_C.", "ops.marlin_gemm"))
    }
    assert calls == {
        ("_custom_ops.py", "torch.ops._C.marlin_gemm"),  # which nothing calls
        ("model_executor/layers/quantization/utils/marlin_utils.py", "torch.ops._C.marlin_gemm"),
    }
