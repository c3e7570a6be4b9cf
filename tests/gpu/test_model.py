"""The image and kiln's reference against Transformers' GlmMoeDsa, on four layers and long prompts."""

import math
from types import SimpleNamespace

import pytest
import torch
from transformers import GlmMoeDsaConfig
from transformers.models.glm_moe_dsa.modeling_glm_moe_dsa import GlmMoeDsaRotaryEmbedding
from vllm.model_executor.layers.rotary_embedding import get_rope

from kiln_vllm.selftest import answers, numbers
from kiln_vllm.selftest.reference import Reference
from kiln_vllm.selftest.subject import Prompts
from kiln_vllm.small_glm.design import ROPE, ROPE_THETA
from kiln_vllm.upstream import VllmConfig, set_current_vllm_config
from tests.gpu.support.gpu_server import serve, small_glm
from tests.support.transformers_glm import in_transformers

# The cache holds two prompts of 4,700 tokens, but not their replies.
ARGS = ["--max-model-len=9216", "--num-gpu-blocks-override=151"]


def exact_tables(model, samples):
    theirs = in_transformers(model)
    inputs = (torch.tensor([sample.tokens]).cuda() for sample in samples)
    return [theirs(tokens, use_cache=False).logits[0].log_softmax(-1).cpu() for tokens in inputs]


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    model = small_glm(1, layers=4)
    prompts = Prompts(model, ordinary=False)
    with serve(model, tmp_path_factory.mktemp("model") / "server.log", ARGS) as server:
        [long] = numbers.sample(server, prompts([9000], 0), new_tokens=100)
        crowded = numbers.sample(server, prompts([4700, 4700], 1), new_tokens=300)
        preemptions = server.counter("num_preemptions")
    tables = exact_tables(model, [long, *crowded])
    torch.cuda.empty_cache()
    ours, with_fp8 = (
        Reference(model, fp8).log_probabilities([long.tokens])[0].cpu() for fp8 in (False, True)
    )
    torch.cuda.empty_cache()
    return SimpleNamespace(
        long=long, crowded=crowded, preemptions=preemptions, tables=tables, ours=ours, with_fp8=with_fp8
    )


def error(sample, places, exact, table=None):
    """Of the server or else of `table`, at the tokens that the server named."""
    rows = sample.prefill | sample.decode
    found = [(n, token, value) for n in places for token, value in rows[n].items()]
    return numbers.rms(
        [(v if table is None else table[n, t].item()) - exact[n, t].item() for n, t, v in found]
    )


@pytest.mark.parametrize("end", [1500, 4000, 9000, 9099], ids=["1500", "4000", "9000", "decode"])
def test_rounding_and_fp8_keys_explain_the_images_distance(served, end, record_property):
    places, exact = range(9000 if end > 9000 else end - 500, end), served.tables[0]
    image, reference, fp8 = (
        error(served.long, places, exact, t) for t in (None, served.ours, served.with_fp8)
    )
    rounding = error(served.long, range(1000, 1500), exact)
    record_property("rms", {"image": image, "reference": reference, "fp8": fp8, "rounding": rounding})
    assert reference < 0.04  # float32 too decides a few close choices
    assert rounding < answers.BF16_ERROR
    assert image < 1.3 * math.hypot(rounding, fp8)


def test_a_preempted_request_goes_on_as_the_model_would(served, record_property):
    assert served.preemptions > 0
    for sample, exact in zip(served.crowded, served.tables[1:], strict=True):
        before, after = error(sample, range(4200, 4699), exact), error(sample, range(4850, 4999), exact)
        record_property("rms", (before, after))
        assert after < 1.4 * before < 0.5


def test_ropes_table_is_transformers_at_the_end_of_the_context():
    settings, positions = {"rope_type": "default", "rope_theta": ROPE_THETA}, torch.arange(190_000, 196_608)
    theirs = GlmMoeDsaRotaryEmbedding(GlmMoeDsaConfig(rope_parameters=settings, qk_rope_head_dim=ROPE))
    exact = torch.cat([each[0, :, : ROPE // 2] for each in theirs(torch.zeros(1), positions[None])], 1)
    with set_current_vllm_config(VllmConfig()), torch.device("cuda"):
        ours = get_rope(ROPE, 196_608, is_neox_style=False, rope_parameters=settings, dtype=torch.bfloat16)
    # There a float32 angle moves in steps of 1/64, in the model's own code too.
    assert (ours.cos_sin_cache.cpu()[positions].float() - exact).abs().max() < 0.02
