"""Which calls of vLLM's sparse backend reach kiln's attention kernel, and with what."""

from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from vllm.model_executor.layers.attention.mla_attention import split_kv_b_proj
from vllm.v1.attention.backends.mla import flashattn_mla_sparse as backend
from vllm.vllm_flash_attn import flash_attn_interface

from kiln.errors import UsageError
from kiln_kernels import _library
from kiln_kernels.attention import Plan, _plans, _workload
from kiln_vllm.features.sparse_decode import backend as ours
from tests.vllm.support.glm_in_vllm import build, cpu_rank, engine_config, write_config

SWITCH = "KILN_SPARSE_DECODE"


@pytest.fixture(scope="module")
def attention(tmp_path_factory):
    """A layer's attention in the real model."""
    folder = write_config(tmp_path_factory.mktemp("glm"), num_hidden_layers=1, first_k_dense_replace=1)
    config = engine_config(folder, "-tp=1", arm="sparse-decode")
    with cpu_rank(config):
        return build(config).model.layers[0].self_attn


@pytest.fixture(scope="module")
def served(attention):
    """The state of its backend."""
    assert isinstance(attention.impl, backend.FlashAttnMLASparseImpl)
    return vars(attention.impl) | {"cu_seqlens_q_buffer": torch.arange(300, dtype=torch.int32)}


@pytest.fixture
def calls(monkeypatch, attention):
    """Stands in for the two GPU kernels."""
    seen = SimpleNamespace(library=mock.Mock(), flash=mock.Mock())
    monkeypatch.setattr(_library, "load", lambda name: seen.library)
    monkeypatch.setattr(backend, "flash_attn_varlen_func", seen.flash)
    monkeypatch.setenv(SWITCH, "1")
    monkeypatch.setattr(ours, "get_current_vllm_config", lambda: attention._vllm_config)
    return seen


@pytest.fixture
def layer(served, calls):
    def make(**changes):
        state = served | {"num_heads": 16} | changes
        with mock.patch.object(
            backend.FlashAttnMLASparseImpl, "__init__", lambda self: vars(self).update(state)
        ):
            return ours.Sm90SparseImpl()

    return make


def batch_of(tokens=4, heads=16):
    return _workload.random_batch(_workload.random_cache(8192, "cpu"), tokens, heads, 50)


def forward(impl, batch, joined=False, pages=None):
    q = torch.cat(batch[:2], dim=-1) if joined else batch[:2]
    pages = batch.cache.view(-1, 64, 576) if pages is None else pages
    return impl._forward_mqa_kernel(
        q, pages, batch.indices, batch.counts, layer=None, block_size=64, is_decode=True
    )


def test_the_switch(attention, monkeypatch):
    choose = attention.get_attn_backend().get_impl_cls
    monkeypatch.delenv(SWITCH, raising=False)
    assert choose() is backend.FlashAttnMLASparseImpl
    monkeypatch.setenv(SWITCH, "1")
    assert choose() is ours.Sm90SparseImpl
    monkeypatch.setenv(SWITCH, "yes")
    with pytest.raises(UsageError, match="must be 0 or 1, not 'yes'"):
        choose()


@pytest.mark.parametrize("joined", [False, True])
@pytest.mark.parametrize(("tokens", "heads"), [(1, 16), (40, 8), (65, 16), (257, 8)])
def test_small_batches_and_prompts_reach_the_kernel(layer, calls, tokens, heads, joined):
    batch = batch_of(tokens, heads)
    result, lse = forward(layer(num_heads=heads), batch, joined)
    out, _, *tensors, scale, _, _, _ = calls.library.sparse_decode.call_args.args
    assert all(map(torch.equal, tensors, batch[:5]))
    assert (result is out, lse, out.shape, out.is_contiguous()) == (True, None, (tokens, heads, 512), True)
    assert scale == pytest.approx(_workload.SCALE)
    assert not calls.flash.called


def test_pages_that_lie_between_other_layers_pages(layer, calls):
    batch = batch_of()
    forward(layer(), batch, pages=batch.cache.view(-1, 2, 64, 576)[:, 1])
    assert torch.equal(calls.library.sparse_decode.call_args.args[4], batch.cache[64:])


@pytest.mark.parametrize("tokens", [4, 257])
def test_shardqs_heads_stay_with_flash_attention(layer, calls, tokens):
    forward(layer(), batch_of(tokens, 64))
    assert calls.flash.called
    assert not calls.library.sparse_decode.called


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"kv_cache_dtype": "fp8"}, "not bfloat16"),
        ({"num_heads": 32}, "32 heads"),
        ({"qk_rope_head_dim": 0}, "512 + 0 wide"),
        ({"_indexer": None, "_topk_indices_buffer": torch.empty(1, 4096)}, "4096 rows"),
    ],
)
def test_other_shapes_fall_back_and_report_why(layer, calls, reports, changes, reason):
    forward(layer(**changes), batch_of())
    [(active, why)] = reports("sparse-decode")
    assert calls.flash.called and not active and reason in why


def test_so_does_a_missing_library(layer, calls, reports, monkeypatch):
    monkeypatch.setattr(_library, "load", mock.Mock(side_effect=_library.LibraryError("it is missing")))
    forward(layer(), batch_of())
    assert calls.flash.called and reports("sparse-decode") == [(False, "it is missing")]


@pytest.mark.parametrize(
    ("tokens", "dtype", "copied", "taken"),
    [
        (64, torch.bfloat16, False, True),
        (65, torch.bfloat16, False, False),
        (4, torch.bfloat16, True, False),
    ],
)
def test_which_value_products_reach_the_kernel(attention, layer, calls, tokens, dtype, copied, taken):
    sizes = attention.kv_lora_rank, attention.num_heads, attention.qk_nope_head_dim, attention.v_head_dim
    weights = split_kv_b_proj(attention.kv_b_proj, torch.bfloat16, *sizes)[1].transpose(0, 1)[:16].to(dtype)
    weights = weights.contiguous() if copied else weights
    latent, out = (weights.new_empty(len(weights), tokens, width) for width in (512, 256))
    with mock.patch.object(torch, "bmm") as stock:
        layer().project_values(latent, weights, out=out)
    assert calls.library.project_values.call_args_list == [mock.call(out, latent, weights)] * taken
    assert stock.call_args_list == [mock.call(latent, weights, out=out)] * (not taken)


def test_the_benchmark_calls_flash_attention_as_vllm_does(layer, calls, monkeypatch):
    batch = batch_of()
    monkeypatch.setattr(flash_attn_interface, "flash_attn_varlen_func", calls.flash)
    forward(layer(num_heads=32), batch)
    _workload.flash_attention(batch, torch.arange(5, dtype=torch.int32))
    theirs, benchmarks = (call.kwargs for call in calls.flash.call_args_list)
    torch.testing.assert_close(benchmarks, theirs, rtol=0, atol=0, check_stride=True)


def test_the_reference_is_attention_over_the_rows_that_count():
    batch = batch_of(2)._replace(counts=torch.tensor([20, 0]))
    batch.indices[0, 0] = -1
    rows, query = batch.cache[batch.indices[0, 1:20]].double(), torch.cat(batch[:2], dim=-1)[0].double()
    expected = torch.nn.functional.scaled_dot_product_attention(query, rows, rows[:, :512], scale=batch.scale)
    torch.testing.assert_close(_workload.reference(batch), torch.stack((expected, 0 * expected)))


def test_a_plan_never_needs_a_second_wave_that_one_block_a_token_would_not():
    def resident(size):
        return 132 if size == 1 else sum(group // size for group in (18, 18, 16, 16, 16, 16, 16, 16))

    for tokens in range(1, 133):
        plan = _plans.choose(tokens, resident)
        assert plan.clustered and max(tokens, plan.slots) <= resident(plan.splits)
    assert _plans.choose(48, resident) == Plan(2, slots=66)
    assert _plans.choose(256, resident) == Plan(1, keeps_rows=True)
