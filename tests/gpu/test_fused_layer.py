"""The fused steps of a decode layer, against float64 or the kernels of vLLM's that they replace."""

import pytest
import torch
from vllm import _custom_ops
from vllm.models.deepseek_v32.common.kernels import fused_norm_rope, fused_q

from kiln_kernels import _library, _timing, fused, moe
from kiln_kernels._timing import relative_error
from kiln_kernels.fused import products
from kiln_kernels.fused._workload import split_pages
from tests.gpu.support.expert_layers import layer_of

pytestmark = pytest.mark.skipif(not _library.path("fused").exists(), reason="needs the arm fused-decode")

each_batch = pytest.mark.parametrize("tokens", [1, 4, 17, 40, 64])
ONE_ROUNDING = 0.002  # to BF16


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def normal(*shape, scale=1.0, dtype=torch.bfloat16):
    return (scale * torch.randn(*shape, device="cuda")).to(dtype)


def turns():
    angles = 7 * torch.rand(1000, fused.ROPE // 2, device="cuda")
    return torch.cat([angles.cos(), angles.sin()], dim=1).bfloat16()


def assert_same_but_for_ties(ours, theirs):
    """Both round float32 values that differ in their last bits."""
    assert (ours.float() != theirs.float()).sum() <= 2 + 0.002 * ours.numel()
    torch.testing.assert_close(ours.float(), theirs.float(), rtol=torch.finfo(ours.dtype).eps, atol=0.002)


@each_batch
def test_add_norm(tokens):
    x, residual, weight = normal(tokens, fused.HIDDEN), normal(tokens, fused.HIDDEN), normal(fused.HIDDEN)
    total = x + residual
    fused.add_norm(x, residual, weight, 0.1)
    assert torch.equal(residual, total)
    exact = torch.nn.functional.rms_norm(total.double(), [fused.HIDDEN], weight.double(), 0.1)
    assert relative_error(x, exact) < ONE_ROUNDING


@each_batch
@pytest.mark.parametrize(
    ("plan", "upper", "lower", "k", "dtype"),
    [
        (products.LATENTS_AND_INDEX_KEY, 2624, 160, 6144, torch.bfloat16),
        (products.QUERIES_AND_INDEX_QUERIES, 4096, 4096, 2048, torch.bfloat16),
        (products.SHARED_UP_AND_ROUTER, 1024, 168, 6144, torch.float32),
        (products.SHARED_UP_AND_ROUTER, 1024, 256, 6144, torch.float32),
    ],
)
def test_stacked_products(plan, upper, lower, k, dtype, tokens):
    x, weights = normal(tokens, k), [normal(upper, k), normal(lower, k)]
    result = products.stacked(plan, x, *weights, dtype)
    exact = x.double() @ torch.cat(weights).double().T
    assert relative_error(result, exact) < (ONE_ROUNDING if dtype == torch.bfloat16 else 1e-6)


@each_batch
@pytest.mark.parametrize("indexed", [False, True])
def test_latents(tokens, indexed):
    whole = normal(tokens, 2784)
    query, key, rope, index_key, _ = whole.split([2048, 512, 64, 128, 32], dim=1)
    positions, table, index_table = torch.randint(1000, (tokens,), device="cuda"), turns(), turns()
    slots, index_slots = (torch.randperm(256, device="cuda")[:tokens] for _ in range(2))
    slots[2:3] = index_slots[2:3] = -1
    query_weight, key_weight = normal(2048), normal(512)
    norm = (normal(128, dtype=torch.float32), normal(128, dtype=torch.float32), 1e-6)

    def memory():
        """Pages lie apart, as when layers take turns in one allocation."""
        cache = torch.zeros(4, 2, 64, 576, dtype=torch.bfloat16, device="cuda")[:, 1]
        index_cache = torch.zeros(4, 2, 64, 132, dtype=torch.uint8, device="cuda")[:, 1]
        return cache, index_cache, torch.zeros(tokens, 2048, dtype=torch.int32, device="cuda")

    ours, theirs, their_keys = memory(), memory(), normal(tokens, 576)
    index = fused.IndexKeys(*norm, index_table, index_slots, *ours[1:]) if indexed else None
    projected = whole if indexed else whole[:, :2624]
    queries, keys = fused.latents(
        projected, positions, query_weight, key_weight, 0.1, table, slots, ours[0], index
    )
    their_queries = fused_norm_rope(
        *(positions, query, query_weight, 0.1, key, key_weight, 0.1, rope, table),
        *(index_key, *norm, index_table, theirs[2]),
        slot_mapping=slots,
        indexer_slot_mapping=index_slots,
        indexer_k_cache=theirs[1],
        mla_kv_cache=theirs[0],
        has_indexer=indexed,
        index_rope_interleave=True,
        kv_c_out=their_keys[:, :512],
        k_pe_out=their_keys[:, 512:],
    )
    assert_same_but_for_ties(queries, their_queries)
    assert_same_but_for_ties(keys, their_keys)
    assert_same_but_for_ties(ours[0], theirs[0])
    (our_index_keys, our_scales), (their_index_keys, their_scales) = map(split_pages, (ours[1], theirs[1]))
    assert_same_but_for_ties(our_index_keys, their_index_keys)
    assert torch.equal(our_scales, their_scales) and our_scales.any() == indexed
    assert torch.equal(ours[2], theirs[2])


@each_batch
@pytest.mark.parametrize("indexed", [False, True])
def test_queries(tokens, indexed):
    whole, key_weight = normal(tokens, 8192), normal(16, 448, 512)[:, :192]
    nope, rope = whole[:, :4096].unflatten(1, (16, 256)).split([192, 64], dim=2)
    positions, table, index_table = torch.randint(1000, (tokens,), device="cuda"), turns(), turns()
    head_weights = normal(tokens, 160)[:, 128:]
    index = fused.IndexQueries(head_weights, index_table, 0.3 * 0.5) if indexed else None
    ours = fused.queries(whole if indexed else whole[:, :4096], positions, key_weight, table, index)
    exact = torch.einsum("thp,hpl->thl", nope.double(), key_weight.double())
    assert relative_error(ours.absorbed, exact) < ONE_ROUNDING
    index_queries, index_weights, turned = fused_q(
        *(positions, rope, table, whole[:, 4096:].unflatten(1, (32, 128)), index_table, ours.absorbed),
        *(torch.ones(1, device="cuda"), head_weights, 0.3, 0.5),
        has_indexer=indexed,
        index_rope_interleave=True,
        quantize_mqa=False,
    )
    assert_same_but_for_ties(ours.turned, turned)
    if indexed:
        assert_same_but_for_ties(ours.index_queries, index_queries)
        torch.testing.assert_close(ours.index_weights, index_weights, rtol=1e-6, atol=0)


@pytest.mark.parametrize(("tokens", "heads"), [(1, 16), (17, 8), (1008, 16), (2096, 64), (8384, 16)])
@pytest.mark.parametrize("indexed", [False, True])
def test_a_prompts_queries(tokens, heads, indexed):
    # As with ShardQ, whose ranks project every head and may then take their own.
    projected, index_heads = normal(tokens, 64, 256)[:, -heads:], normal(tokens, 32, 128)
    positions, table, index_table = torch.randint(1000, (tokens,), device="cuda"), turns(), turns()
    head_weights = normal(tokens, 160)[:, 128:]
    index = (index_heads, fused.IndexQueries(head_weights, index_table, 0.3 * 0.5)) if indexed else ()
    ours = fused.prompt_queries(projected, positions, table, *index)
    nope, rope = projected.split([192, 64], dim=2)
    theirs = fused_q(
        *(positions, rope, table, index_heads, index_table, nope),
        *(torch.ones(1, device="cuda"), head_weights, 0.3, 0.5),
        has_indexer=indexed,
        index_rope_interleave=True,
        quantize_mqa=False,
    )
    assert_same_but_for_ties(ours[2], theirs[2])
    if indexed:
        # The largest value of a head may lie on the edge between two scales.
        same = torch.isclose(ours[1], theirs[1], rtol=1e-6, atol=0)
        assert (~same).sum() <= 1e-5 * same.numel()
        assert_same_but_for_ties(
            *(each[0].view(torch.uint8)[same].view(each[0].dtype) for each in (ours, theirs))
        )


@each_batch
@pytest.mark.parametrize("experts", [168, 256])
def test_route(tokens, experts):
    projected = normal(tokens, 1024 + experts, scale=2, dtype=torch.float32)
    gate, up, logits = projected.split([512, 512, experts], dim=1)
    bias, padding = normal(experts, scale=0.1, dtype=torch.float32), torch.arange(tokens, device="cuda") == 2
    ids, weights, activations = fused.route(projected, bias, 2.5, padding)
    their_weights, their_ids = _custom_ops.grouped_topk(
        logits.contiguous(), 1, 1, 8, True, 2.5, bias, 1, padding
    )
    assert torch.equal(ids, their_ids)
    torch.testing.assert_close(weights, their_weights, rtol=1e-4, atol=0)
    assert relative_error(activations, torch.nn.functional.silu(gate.double()) * up) < 1.2 * ONE_ROUNDING


def test_equal_logits_route_to_the_first_experts_and_nan_to_real_ones():
    projected = torch.zeros(2, 1024 + 168, device="cuda")
    projected[1] = torch.nan
    ids, _, _ = fused.route(projected, torch.zeros(168, device="cuda"), 1.0)
    assert ids.tolist() == [[*range(8)]] * 2


@each_batch
def test_experts_add_the_shared_one(tokens):
    layer = layer_of(count=12)
    batch = layer.batch(tokens)
    routed = layer.experts.reference(*batch)
    shared = moe.SharedExpert(normal(tokens, 512), normal(fused.HIDDEN, 512, scale=float(routed.std()) / 22))
    exact = routed + shared.activations.double() @ shared.down.double().T
    assert relative_error(moe.experts(*batch, *layer.packed, shared=shared), exact) < 0.003


@pytest.mark.parametrize("tokens", [4, 40])
def test_overlapped_layers_give_the_bits_of_launches_that_wait(tokens):
    packed, start = layer_of().packed, normal(2, tokens, fused.HIDDEN)
    up, router, down = (
        normal(1024, 6144, scale=0.01),
        normal(168, 6144, scale=0.01),
        normal(6144, 512, scale=0.05),
    )
    weight, bias, results = normal(6144), torch.zeros(168, device="cuda"), []

    def three_layers(pause=lambda: None):
        x, residual = start.clone()
        for _ in range(3):
            fused.add_norm(x, residual, weight, 1e-5)
            pause()
            projected = products.stacked(products.SHARED_UP_AND_ROUTER, x, up, router, torch.float32)
            pause()
            ids, weights, activations = fused.route(projected, bias, 2.5)
            pause()
            x = moe.experts(x, ids, weights, *packed, shared=moe.SharedExpert(activations, down))
            pause()
        results.append(x)

    graph = _timing.capture(three_layers)
    for _ in range(10):
        start.normal_()
        graph.replay()
        three_layers(torch.cuda.synchronize)
        assert torch.equal(results[1], results[-1])


def test_refusals():
    x, weight = normal(4, fused.HIDDEN), normal(fused.HIDDEN)
    with pytest.raises(RuntimeError, match="x must be on a GPU"):
        fused.add_norm(x.cpu(), x, weight, 0.1)
    with pytest.raises(RuntimeError, match="residual must have size 4 in dimension 0, not 3"):
        fused.add_norm(x, x[:3], weight, 0.1)
    with pytest.raises(RuntimeError, match="the rows of residual must be aligned to 16 bytes"):
        fused.add_norm(x, normal(4, fused.HIDDEN + 1)[:, 1:], weight, 0.1)
    with pytest.raises(RuntimeError, match="8 to 256 experts, not 4"):
        fused.route(torch.zeros(4, 1028, device="cuda"), torch.zeros(4, device="cuda"), 1.0)
