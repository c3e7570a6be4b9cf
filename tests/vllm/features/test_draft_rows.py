"""The draft-used-rows arm: vLLM's speculator and MTP model, with plain torch for attention and experts."""

from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from vllm.config import CUDAGraphMode
from vllm.model_executor.layers.layernorm import RMSNorm
from vllm.v1.worker.gpu import spec_decode
from vllm.v1.worker.gpu.spec_decode.mtp import speculator as mtp

from kiln_vllm.features.draft_used_rows import speculator as draft_rows
from kiln_vllm.small_glm import weights
from kiln_vllm.small_glm.tokenizer import build_tokenizer
from tests.vllm.support.glm_in_vllm import PROFILES, build, cpu_rank, engine_config, write_design
from tests.vllm.support.tiny_glm import tiny

DESIGN = tiny("nvfp4", layers=2, hidden=128, kv_rank=512)
MOST_REQUESTS = 8


@pytest.fixture(scope="module")
def checkpoint():
    torch.manual_seed(0)
    return list(weights.tensors(DESIGN, build_tokenizer(DESIGN.vocabulary)))


@pytest.fixture
def log(reports):
    return lambda: reports("draft-used-rows")


def plain_experts(moe, hidden_states):
    """Row by row, so that a row's rounding does not depend on the others."""
    layer, results = moe.experts.routed_experts, []
    for row in hidden_states.float():
        shares, chosen = (moe.gate.weight.float() @ row).sigmoid().topk(layer.top_k)
        gate, up = (layer.w13_weight[chosen].float() @ row).chunk(2, dim=1)
        inner = torch.nn.functional.silu(gate) * up
        results.append(torch.einsum("e,ehw,ew->h", shares, layer.w2_weight[chosen].float(), inner))
    return torch.stack(results).bfloat16()


@pytest.fixture
def first_pass(tmp_path, checkpoint, monkeypatch, log):
    monkeypatch.delenv("KILN_DRAFT_NVFP4", raising=False)
    monkeypatch.setattr(RMSNorm, "forward", RMSNorm.forward_native)

    def run(switch, tokens, used, mode=CUDAGraphMode.NONE, requests=None):
        monkeypatch.setenv(draft_rows.FEATURE.switch, switch)
        flags = "-tp=1", f"--max-num-seqs={MOST_REQUESTS}", "--max-num-batched-tokens=256"
        config = engine_config(write_design(tmp_path, DESIGN), *flags, arm="draft-used-rows")
        seen = SimpleNamespace()
        with cpu_rank(config):
            model = build(config, draft=True, device="cpu")
            model.load_weights(iter(checkpoint))
            [layer] = model.model.layers.values()
            layer.shared_head.head.weight.data.copy_(dict(checkpoint)["lm_head.weight"])

            def attend(positions, hidden_states):
                seen.cached = hidden_states.clone()
                return (hidden_states.float().cumsum(0) / tokens).bfloat16()

            def experts(hidden_states, router_logits):
                seen.rows = len(hidden_states)
                return plain_experts(layer.mtp_block.mlp, hidden_states)

            layer.mtp_block.self_attn.forward, layer.mtp_block.mlp.experts.forward = attend, experts
            monkeypatch.setattr(mtp, "load_eagle_model", lambda *_: model)
            speculator = spec_decode.init_speculator(config, torch.device("cpu"), None)
            speculator.model = speculator.load_draft_model(None, set())
            speculator.prefill_cudagraph_manager = mock.Mock(
                run_pw_graph=lambda model, inputs: model(**inputs)
            )

            draw = torch.Generator().manual_seed(1)
            speculator.input_buffers.input_ids.random_(DESIGN.vocabulary, generator=draw)
            speculator.input_buffers.positions.copy_(torch.arange(256))
            speculator.hidden_states.normal_(generator=draw)
            speculator.last_token_indices[: len(used)] = torch.tensor(used)
            seen.states = []
            model.register_forward_hook(lambda _, __, result: seen.states.append(result[0][used]))
            with torch.inference_mode():
                speculator._prefill(requests or len(used), tokens, None, None, None, mode)
                seen.first_rows, seen.drafts = seen.rows, speculator.draft_tokens[: requests or len(used), 0]
                seen.first_cached = seen.cached
                speculator._run_model(tokens, None, None, None)
        return seen

    return run


ON = PROFILES["draft-used-rows"]["env"][draft_rows.FEATURE.switch]


@pytest.mark.parametrize(
    ("case", "rows"),
    [
        pytest.param({"tokens": 12, "used": [3, 4, 10]}, 3, id="decoding, with drafts rejected"),
        pytest.param({"tokens": 16, "used": [0, 6, 9], "requests": 4}, 4, id="padded to a graph's size"),
        pytest.param(
            {"tokens": 24, "used": [1, 5, 22], "requests": 1, "mode": CUDAGraphMode.PIECEWISE},
            MOST_REQUESTS,
            id="a piecewise graph, captured for one request and replayed for three",
        ),
    ],
)
@pytest.mark.patch("draft-used-rows")
def test_the_used_rows_and_the_cache_are_the_same_from_fewer_rows(first_pass, log, case, rows):
    before, after = first_pass("0", **case), first_pass(ON, **case)
    assert (before.first_rows, after.first_rows) == (case["tokens"], rows)
    assert before.states[0].isfinite().all() and before.states[0].std() > 0.5
    assert torch.equal(before.states[0], after.states[0])
    assert torch.equal(before.drafts, after.drafts)
    assert torch.equal(before.first_cached, after.first_cached)
    assert after.rows == case["tokens"], "the later passes use every row"
    assert [active for active, _ in log()] == [True]


@pytest.mark.parametrize(
    ("flag", "reason"), [("--enable-expert-parallel", "expert parallelism"), ("-dp=2", "data parallelism")]
)
def test_where_ranks_share_out_the_rows_it_falls_back(tmp_path, monkeypatch, log, flag, reason):
    alone, config = (engine_config(write_design(tmp_path, DESIGN), "-tp=1", *each) for each in ([], [flag]))
    with cpu_rank(alone):
        model = build(alone, draft=True)
    monkeypatch.setattr(mtp, "load_eagle_model", lambda *_: model)
    monkeypatch.setenv(draft_rows.FEATURE.switch, ON)
    speculator = draft_rows.UsedRowsSpeculator(config, torch.device("meta"))
    speculator.load_draft_model(None, set())
    assert speculator.experts is None and log() == [(False, f"{reason} is on")]
