"""Which parts of the real model the arm fused-decode takes over, and which steps it leaves to vLLM."""

from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from vllm.config import VllmConfig, set_current_vllm_config

from kiln_kernels import _library
from kiln_vllm.features.fused_decode import indexer, parts
from kiln_vllm.features.fused_decode.norm import Norm
from kiln_vllm.small_glm.design import SHAPES
from tests.vllm.support.glm_in_vllm import PROFILES, build, cpu_rank, engine_config, write_design

ARM = "fused-decode"


@pytest.fixture
def seen(monkeypatch):
    """Stands in for the GPU kernels and the log."""
    seen = SimpleNamespace(library=mock.Mock(), log=mock.Mock())
    monkeypatch.setattr(_library, "load", lambda name: seen.library)
    monkeypatch.setattr(indexer, "served", set())
    monkeypatch.setattr(parts, "logger", seen.log)
    return seen


@pytest.fixture
def model(tmp_path, monkeypatch, seen):
    """A small GLM at the shapes of one rank."""

    def make(*flags, of=4, draft=False, **env):
        env = PROFILES[ARM]["env"] | env
        for name, value in env.items():
            monkeypatch.setenv(name, value)
        folder = write_design(tmp_path, SHAPES["nvfp4"].cut(1, of=of), num_experts=None)
        config = engine_config(folder, "-tp=1", *flags, arm=ARM, env=env)
        with cpu_rank(config):
            return build(config, draft).model

    return make


def lines(method):
    return {call.args[0] % call.args[1:] for call in method.call_args_list}


def taken(layer):
    return {
        name
        for name, part in layer.named_children()
        if isinstance(part, Norm) or getattr(part, "is_fused", False)
    }


NORMS = {"input_layernorm", "post_attention_layernorm"}


@pytest.mark.patch("glm-layer-classes")
def test_every_part_of_the_target(model, seen, reports):
    layers = model().layers
    assert taken(layers[0]) == {"self_attn", *NORMS}  # a dense layer
    assert taken(layers[-1]) == {"self_attn", "mlp", *NORMS}
    assert indexer.served == {layers[0].self_attn.indexer.k_cache.prefix}
    every = "indexer; norms; prompts' queries; router and shared expert; steps before attention"
    assert reports(ARM) == [(True, f"for: {every}")]
    assert not lines(seen.log.warning_once)


def test_the_draft_keeps_its_experts(model, seen):
    [layer] = model(draft=True).layers.values()
    assert taken(layer.mtp_block) == {"self_attn", *NORMS}
    assert indexer.served and not lines(seen.log.warning_once)


def test_switched_off(model, seen, reports):
    assert not taken(model(KILN_FUSED_DECODE="0").layers[-1])
    assert not indexer.served and not seen.log.mock_calls and not reports(ARM)


@pytest.mark.parametrize(
    ("settings", "left", "reason"),
    [
        ({"of": 8}, NORMS, "steps before attention to vLLM: a rank has 8 heads, not 16"),
        ({"VLLM_GLM52_SM90_FUSED_A_GEMM": "0"}, NORMS, "its projections do not run on the decode GEMM"),
        ({"VLLM_GLM52_SM90_FUSED_MOE": "0"}, {"self_attn", *NORMS}, "VLLM_GLM52_SM90_FUSED_MOE is off"),
    ],
)
def test_a_part_that_is_left_to_vllm_says_why_and_fails_no_gate(model, seen, reports, settings, left, reason):
    assert taken(model(**settings).layers[-1]) == left
    said = lines(seen.log.warning_once)
    assert any(reason in line for line in said)
    assert [active for active, _ in reports(ARM)] == [True]


def test_with_no_part_in_use_it_is_not_active(model, reports):
    assert not taken(model("--enable-expert-parallel").layers[-1])
    assert reports(ARM) == [(False, "expert parallelism is on")]


def test_a_chosen_top_k_backend_is_kept(model, seen):
    model('--kernel-config={"sparse_indexer_topk_backend": "persistent"}')
    assert not indexer.served
    assert any("indexer to vLLM: a top-k backend" in line for line in lines(seen.log.warning_once))


@pytest.mark.parametrize(
    ("tokens", "has_residual", "ours"), [(64, True, True), (65, True, False), (4, False, False)]
)
def test_other_steps_reach_the_modules_own_code(seen, tokens, has_residual, ours):
    with set_current_vllm_config(VllmConfig()):
        norm = Norm(6144)
    own = norm._forward_method = mock.Mock()
    x = torch.empty(tokens, 6144, dtype=torch.bfloat16)
    norm.forward(x, x.clone() if has_residual else None)
    assert (seen.library.add_norm.default.called, own.called) == (ours, not ours)


@pytest.mark.parametrize(
    ("name", "requests", "span", "page", "ours"),
    [
        ("served", 16, 4, 64, True),
        ("served", 64, 1, 64, True),
        ("served", 17, 4, 64, False),
        ("served", 2, 3, 64, False),
        ("served", 2, 4, 128, False),
        ("another", 2, 4, 64, False),
    ],
)
def test_the_indexers_steps(seen, name, requests, span, page, ours):
    indexer.served.add("served")
    decode = SimpleNamespace(seq_lens=torch.ones(70, span), block_table=torch.ones(70, 2), indices=None)
    operands = torch.ones(requests, span, 32, 128), torch.ones(99, 32), torch.ones(3, page, 1, 132)
    assert indexer.select(name, *operands, decode, 100, torch.ones(99, 2048)) == ours
    assert seen.library.index_top.default.called == ours
    if ours:
        shapes = [tuple(each.shape) for each in seen.library.index_top.default.call_args.args]
        assert shapes == [(64, 2048), (64, 128), (64,)]


@pytest.mark.patch("fused-decode")
def test_vllms_indexer_offers_its_decoding_tokens(monkeypatch):
    from vllm.model_executor.layers import sparse_attn_indexer as own
    from vllm.v1.attention.backends.mla.indexer import DeepseekV32IndexerMetadata

    decode = mock.Mock(decode_lens=torch.full((2,), 4), requires_padding=False, seq_lens=torch.ones(2, 4))
    counts = {
        "prefill": None,
        "num_decodes": 2,
        "num_decode_tokens": 8,
        "num_prefills": 0,
        "num_prefill_tokens": 0,
    }
    metadata = mock.Mock(DeepseekV32IndexerMetadata, decode=decode, slot_mapping=torch.arange(8), **counts)
    monkeypatch.setattr(own, "get_forward_context", lambda: mock.Mock(attn_metadata={"keys": metadata}))
    monkeypatch.setattr(indexer, "select", select := mock.Mock(return_value=True))
    queries, cache, out = torch.ones(8, 32, 128), torch.ones(3, 64, 132), torch.ones(8, 2048)
    sizes = 128, "ue8m0", 2048, 128, 100, 100
    given = torch.ones(8, 1), "keys", cache, queries, None, None, torch.ones(8, 32), *sizes, out
    options = {
        "use_pcp": False,
        "pcp_shard_decode_requests": False,
        "dense_mha_metadata_layer_name": "",
        "skip_topk_buffer_clear": True,
    }
    assert own.sparse_attn_indexer(*given, skip_k_cache_insert=True, **options) is out
    name, by_request, _, pages, *rest = select.call_args.args
    assert (name, by_request.shape, pages.shape) == ("keys", (2, 4, 32, 128), (3, 64, 1, 132))
    assert rest == [decode, 100, out]


def test_a_prompts_logits_keep_to_the_room_that_vllm_has_for_them(seen):
    indexer.served.add("served")
    starts = torch.tensor([0] * 4 + [3004] * 6, dtype=torch.int32)
    lengths = torch.tensor([*range(3001, 3005), *range(1, 7)], dtype=torch.int32)
    chunk = SimpleNamespace(
        cu_seqlen_ks=starts, cu_seqlen_ke=starts + lengths, max_seqlen_k=3004, local_total_seq_lens=3010
    )
    queries, scales = torch.ones(10, 32, 128).to(torch.float8_e4m3fn), torch.rand(3010, 1)
    operands = queries, torch.ones(10, 32), torch.ones(3010, 128), scales.view(torch.uint8), chunk, 4
    assert not indexer.select_for_prompts("another", *operands, out := torch.ones(10, 2048))
    assert indexer.select_for_prompts("served", *operands, out)
    logits, _, _, _, given_scales, *bounds = zip(
        *(call.args for call in seen.library.prompt_logits.default.call_args_list), strict=True
    )
    assert [each.shape for each in logits] == [(4, 3008), (4, 3008), (2, 3008)]
    assert torch.equal(given_scales[0], scales[:, 0])
    assert [torch.cat(each).tolist() for each in bounds] == [starts.tolist(), lengths.tolist()]
    written = [call.args[0].data_ptr() for call in seen.library.index_top.default.call_args_list]
    assert written == [out[row].data_ptr() for row in (0, 4, 8)]


@pytest.mark.parametrize(
    ("tokens", "settings", "ours"),
    [(65, {}, True), (64, {}, False), (65, {"of": 8}, True), (65, {"KILN_FUSED_DECODE": "0"}, False)],
)
def test_a_prompts_queries(model, seen, tokens, settings, ours):
    layer = model(**settings).layers[0].self_attn
    heads, weights = torch.ones(tokens, layer.num_local_heads, 256), torch.ones(tokens, 32)
    result = layer.turn_prompt(torch.arange(tokens), heads, torch.ones(tokens, 32, 128), weights)
    assert bool(result) == seen.library.prompt_queries.default.called == ours
    if ours:
        assert seen.library.prompt_queries.default.call_args.args[-1] == pytest.approx((128 * 32) ** -0.5)


@pytest.mark.patch("fused-decode")
def test_vllms_layer_offers_a_prompts_queries(model, monkeypatch):
    from vllm.models.deepseek_v32 import attention as own

    layer, turned = model().layers[0].self_attn, mock.sentinel.turned
    monkeypatch.setattr(own, "get_forward_context", lambda: mock.Mock(attn_metadata=None, slot_mapping={}))
    monkeypatch.setattr(own, "get_attention_context", lambda name: (None,) * 4)
    monkeypatch.setattr(own, "fused_norm_rope", lambda positions, latent, *_, **__: latent)
    layer.turn_prompt = mock.Mock(return_value=(None, None, turned))
    layer._should_prepare_mqa_query = lambda *_: False
    layer._sparse_indexer_and_attn, layer.impl = mock.Mock(), mock.Mock()
    for name, width in (("fused_qkv_a_proj", 2624), ("q_b_proj", 4096), ("o_proj", 6144)):
        getattr(layer, name).forward = lambda x, width=width: (torch.ones(65, width), None)
    for name, width in (("wk_weights_proj", 160), ("wq_b", 4096)):
        getattr(layer.indexer, name).forward = lambda x, width=width: (torch.ones(65, width), None)
    layer(torch.arange(65), torch.ones(65, 6144))
    shapes = [tuple(each.shape) for each in layer.turn_prompt.call_args.args]
    assert shapes == [(65,), (65, 16, 256), (65, 32, 128), (65, 32)]
    assert any(each is turned for each in layer._sparse_indexer_and_attn.call_args.args)
