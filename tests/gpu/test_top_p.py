"""Top-p and top-k keep no more than they must where logits tie, as BF16's often do."""

import pytest
import torch
from vllm.v1.sample.ops.topk_topp_sampler import apply_top_k_top_p, flashinfer_sample

from kiln_vllm import facts

VOCABULARY = 154_880


@pytest.mark.parametrize("rows", [1, 4, 40, 256])
@pytest.mark.parametrize("top_p", [0.01, 0.5, 0.95])
@pytest.mark.parametrize("spread", [0.5, 4])
def test_the_nucleus_is_the_smallest_that_reaches_top_p(rows, top_p, spread):
    torch.manual_seed(rows)
    logits = (spread * torch.randn(rows, VOCABULARY, device="cuda")).bfloat16().float()
    logits[:, 7] = logits.amax(1)
    kept = apply_top_k_top_p(logits.clone(), None, torch.full((rows,), top_p, device="cuda")).isfinite()
    chances = logits.double().softmax(1)
    mass, least = (chances * kept).sum(1), chances.masked_fill(~kept, 1).amin(1)
    assert (least >= chances.masked_fill(kept, 0).amax(1)).all()
    assert (mass > top_p - 2e-5).all() and (mass - least < top_p + 2e-5).all()


def test_flashinfers_sampler_draws_both_of_a_tie_and_so_is_off():
    logits = torch.zeros(256, VOCABULARY, device="cuda")
    logits[:, [7, 9]] = 30
    assert set(flashinfer_sample(logits, None, torch.full((256,), 0.01, device="cuda")).tolist()) == {7, 9}
    assert facts.read().env["VLLM_USE_FLASHINFER_SAMPLER"] == "0"
