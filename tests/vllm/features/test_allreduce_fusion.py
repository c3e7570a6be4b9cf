from unittest import mock

import pytest
import torch
from vllm.model_executor.layers.fused_allreduce_gemma_rms_norm import _max_token_num
from vllm.models.common.ops import fused_allreduce_rms_norm as fusion
from vllm.models.deepseek_v32.nvidia import mtp

from tests.vllm.support.glm_in_vllm import build, cpu_rank, engine_config, write_config
from tests.vllm.support.pretend_gpu import CAPABILITY

HIDDEN = 6144


@pytest.mark.patch("allreduce-fusion-ceiling")
def test_four_hopper_gpus_fuse_up_to_14_mib():
    assert _max_token_num(4, HIDDEN, torch.bfloat16) == 1194


@pytest.mark.parametrize(("gpu", "ranks", "mib"), [((9, 0), 2, 64), ((9, 0), 8, 0.5), ((10, 0), 4, 32)])
def test_other_ceilings_are_upstreams(monkeypatch, gpu, ranks, mib):
    monkeypatch.setitem(CAPABILITY, "value", gpu)
    assert _max_token_num(ranks, 2**9, torch.bfloat16) == mib * 2**10


def test_every_all_reduce_of_a_step_is_fused_with_its_norm(tmp_path, monkeypatch):
    config = engine_config(write_config(tmp_path, num_hidden_layers=4), "-tp=1")
    kernel = mock.Mock()
    monkeypatch.setattr(fusion, "flashinfer_trtllm_fused_allreduce_norm", kernel)
    monkeypatch.setattr(fusion, "get_tensor_model_parallel_world_size", lambda: 4)
    monkeypatch.setattr(fusion, "_can_use_flashinfer", lambda states, ranks: (True, 1194))
    monkeypatch.setattr(
        mtp, "fused_eh_norm", lambda _, embeds, states, *rest: torch.cat([embeds, states], -1)
    )
    states = torch.empty(40, HIDDEN, dtype=torch.bfloat16, device="meta")
    positions = torch.empty(40, dtype=torch.int64, device="meta")

    with cpu_rank(config):
        target, draft = build(config).model, build(config, draft=True).model.layers["4"]
        layers = [*target.layers, draft.mtp_block]
        for layer in layers:
            # A layer that reduced its own output would make a second, unfused all-reduce.
            assert not layer.self_attn.o_proj.reduce_results
            mlp = getattr(layer.mlp, "shared_experts", layer.mlp)
            assert not mlp.down_proj.reduce_results
            for part in layer.self_attn, layer.mlp, layer.input_layernorm:
                part.forward = lambda *args, **kwargs: states
        target(None, positions, None, inputs_embeds=states)
        draft(None, positions, states, inputs_embeds=states)

    first, *middle, last = layers
    norms = [first.post_attention_layernorm]
    norms += [norm for layer in middle for norm in (layer.input_layernorm, layer.post_attention_layernorm)]
    norms += [target.norm, last.post_attention_layernorm, draft.shared_head.norm]
    assert [id(call.kwargs["rms_gamma"]) for call in kernel.call_args_list] == [id(n.weight) for n in norms]
