"""Which steps vLLM's sampler sends to AIR top-p. tests/gpu/test_top_p.py has the cut itself."""

from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from vllm.v1.worker.gpu.sample import states

from kiln.formats import server_log
from kiln_vllm.features.air_top_p import top_p


@pytest.fixture
def cutter(monkeypatch):
    monkeypatch.setenv(top_p.SWITCH, "1")
    monkeypatch.setattr(top_p, "flashinfer_sampler_supported", lambda: True)
    monkeypatch.setattr(top_p, "cut", lambda *_: "AIR")
    monkeypatch.setattr(top_p, "logger", mock.Mock())
    monkeypatch.setattr(states, "apply_top_k_top_p", lambda *_, **__: "vLLM")

    def cutter(rows, top_k=None):
        held = SimpleNamespace(get_top_k_top_p=lambda *_: (top_k, torch.full((rows,), 0.95), True))
        return states.SamplingStates.apply_top_k_top_p(held, torch.empty(rows, 8), None, None)

    top_p._is_usable.cache_clear()
    yield cutter
    top_p._is_usable.cache_clear()


@pytest.mark.patch("air-top-p")
def test_it_takes_the_sizes_at_which_it_wins_and_no_step_with_a_top_k(cutter):
    assert [cutter(rows) for rows in (4, 16, 20, 40, 64, 68)] == ["vLLM"] * 2 + ["AIR"] * 3 + ["vLLM"]
    assert cutter(40, top_k=torch.full((40,), 5)) == "vLLM"


def test_switched_off_it_says_nothing(cutter, monkeypatch):
    monkeypatch.setenv(top_p.SWITCH, "0")
    assert cutter(40) == "vLLM"
    assert top_p.logger.mock_calls == []


@pytest.mark.parametrize("cause", ["VLLM_BATCH_INVARIANT", "FlashInfer's sampler"])
def test_it_falls_back_with_one_warning_that_the_gates_see(cutter, monkeypatch, cause):
    if cause.isupper():
        monkeypatch.setenv(cause, "1")
    else:
        monkeypatch.setattr(top_p, "flashinfer_sampler_supported", lambda: False)
    assert [cutter(40), cutter(40)] == ["vLLM"] * 2
    [(message, *values)] = [call.args for call in top_p.logger.warning.mock_calls]
    line = "WARNING 01-01 00:00:00 [air_top_p.py:1] " + message % tuple(values)
    assert cause in line and server_log.faults(line)
