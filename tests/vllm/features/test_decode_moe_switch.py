"""The patch itself. It stands apart from test_decode_moe.py because it also runs on stock vLLM."""

import pytest
from vllm.model_executor.layers.fused_moe.oracle.nvfp4 import NvFp4MoeBackend, backend_to_kernel_cls

SWITCH = "VLLM_GLM52_SM90_FUSED_MOE"
PREFILL_SWITCH = "VLLM_GLM52_SM90_PREFILL_MOE"


def marlin_backend():
    return [experts.__name__ for experts in backend_to_kernel_cls(NvFp4MoeBackend.MARLIN)]


@pytest.mark.patch("sm90-decode-moe")
@pytest.mark.parametrize(
    ("decode", "prefill", "name"),
    [("1", "0", "Sm90DecodeExperts"), ("0", "1", "Sm90PrefillExperts"), ("1", "1", "Sm90Experts")],
)
def test_the_switches_select_kilns_experts(monkeypatch, decode, prefill, name):
    monkeypatch.setenv(SWITCH, decode)
    monkeypatch.setenv(PREFILL_SWITCH, prefill)
    assert marlin_backend() == [name]


def test_without_the_switches_marlin_is_untouched(monkeypatch):
    for switch in (SWITCH, PREFILL_SWITCH):
        monkeypatch.delenv(switch, raising=False)
    assert marlin_backend() == ["MarlinExperts"]
    for switch in (SWITCH, PREFILL_SWITCH):
        monkeypatch.setenv(switch, "0")
    assert marlin_backend() == ["MarlinExperts"]
