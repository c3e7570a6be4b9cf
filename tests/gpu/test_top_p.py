"""AIR top-p against a sort in float64, at GLM-5.2's vocabulary."""

import pytest
import torch

from kiln_vllm.features.air_top_p import top_p as air_top_p

VOCABULARY = 154_880
TOP_PS = (0.95, 1.0, 0.5, 1e-6, 0.999)


def logits_of(kind, rows):
    torch.manual_seed(0)
    noise = torch.randn(rows, VOCABULARY, device="cuda")
    logits = (noise * {"flat": 0.1, "sharp": 40}.get(kind, 4)).bfloat16().float()
    if allowed := {"a grammar's few": 7, "one forced": 1}.get(kind):
        logits[:, :150_000] = logits[:, 150_000 + allowed :] = -torch.inf
    return logits


@pytest.mark.parametrize("rows", [1, 5, 40, 64])
@pytest.mark.parametrize("kind", ["usual", "flat", "sharp", "a grammar's few", "one forced"])
def test_the_nucleus_is_the_least_that_holds_top_p_and_the_same_each_time(kind, rows):
    logits, top_p = logits_of(kind, rows), torch.tensor(TOP_PS, device="cuda").repeat(rows)[:rows]
    cut, again = (air_top_p.cut(logits.clone(), top_p) for _ in range(2))
    kept, chances = cut.isfinite(), logits.double().softmax(-1)
    edge = cut.where(kept, torch.inf).amin(-1, keepdim=True)

    assert torch.equal(cut, again) and torch.equal(cut, logits.where(logits >= edge, -torch.inf))
    assert torch.equal(cut[top_p == 1], logits[top_p == 1])
    assert ((chances * kept).sum(-1) > top_p - 1e-4).all() and kept.any(-1).all()
    assert ((chances * (logits > edge)).sum(-1) < top_p + 1e-4).all()


def test_a_row_with_no_number_spares_the_others():
    logits, top_p = logits_of("usual", 4), torch.full((4,), 0.95, device="cuda")
    expected = air_top_p.cut(logits.clone(), top_p)
    logits[1], logits[2] = torch.nan, -torch.inf
    assert torch.equal(air_top_p.cut(logits, top_p)[::3], expected[::3])
