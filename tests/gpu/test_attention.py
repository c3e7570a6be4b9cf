"""The sparse attention kernel against float64. The benchmark compares its error with FlashAttention's."""

import pytest
import torch

from kiln_kernels import _library, _timing
from kiln_kernels.attention import Plan, project_values, sparse_decode
from kiln_kernels.attention._workload import random_batch, random_cache, random_prompt, reference

pytestmark = pytest.mark.skipif(not _library.path("attention").exists(), reason="needs the arm sparse-decode")

# Rounding the result to BF16 costs 0.0017, and rounding the weights at most as much again.
TOLERANCE = 0.0026
PLANS = [
    *map(Plan, (1, 2, 3, 7)),
    Plan(2, slots=66),
    Plan(3, clustered=False, slots=44),
    Plan(16, clustered=False),
]


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.fixture
def cache():
    return random_cache(1 << 18)


def check(batch, plan=None):
    out = batch.q_latent.new_full(batch.q_latent.shape, torch.nan)
    sparse_decode(*batch, out=out, plan=plan)
    exact = reference(batch)
    # Token by token, so that a long context's small values count too.
    assert ((out - exact).norm(dim=(1, 2)) <= TOLERANCE * exact.norm(dim=(1, 2))).all()
    return out


@pytest.mark.parametrize("heads", [16, 8])
@pytest.mark.parametrize("tokens", [1, 4, 8, 12, 16, 24, 32, 40, 48, 64, 96, 256])
def test_glm_batches(cache, tokens, heads):
    check(random_batch(cache, tokens, heads, 4096))


@pytest.mark.parametrize("heads", [16, 8])
@pytest.mark.parametrize(("tokens", "context"), [(133, 90112), (1008, 1008), (3000, 4096), (8384, 16384)])
def test_prompts(cache, tokens, context, heads):
    check(random_prompt(cache, tokens, heads, context))


@pytest.mark.parametrize("splits", range(1, 17))
@pytest.mark.parametrize("clustered", [True, False])
def test_every_number_of_splits(cache, splits, clustered):
    check(random_batch(cache, 3, 16, 4096), Plan(splits, clustered, slots=5))


@pytest.mark.parametrize("plan", [None, *PLANS], ids=str)
def test_contexts_of_every_kind_of_length(cache, plan):
    counts = [0, 1, 2, 15, 16, 17, 31, 32, 33, 128, 129, 257, 1000, 2033, 2047, 2048, 5000, -1]
    batch = random_batch(cache, len(counts), 16, 4096)
    check(batch._replace(counts=batch.counts.new_tensor(counts)), plan)


@pytest.mark.parametrize("plan", PLANS, ids=str)
@pytest.mark.parametrize("missing", [-1, 1 << 18, 2**31 - 1])
def test_missing_rows_are_skipped_whatever_the_cache_holds(cache, missing, plan):
    batch = random_batch(cache, 8, 16, 4096)
    batch.indices[torch.rand(8, 2048, device=cache.device) < 0.3] = missing
    batch.indices[1, :1500] = batch.indices[2] = missing
    used = batch.indices[batch.present()]
    poisoned = torch.full_like(cache, torch.nan)
    poisoned[used] = cache[used]
    check(batch._replace(cache=poisoned), plan)


@pytest.mark.parametrize("plan", PLANS, ids=str)
def test_padded_rows_give_zeros_whatever_they_hold(cache, plan):
    batch = random_batch(cache, 8, 16, 700, padding=4)
    batch.q_latent[4:] = torch.nan
    assert not check(batch, plan)[4:].any()


@pytest.mark.parametrize("scale", [0, 1e-3, 1, 30])
def test_flat_and_sharp_weights(cache, scale):
    check(random_batch(cache, 8, 16, 4096)._replace(scale=scale))


def test_a_joined_query_of_few_heads_and_fewer_indices(cache):
    batch = random_batch(cache, 5, 3, 4096)
    latent, rope = torch.cat(batch[:2], dim=-1).split([512, 64], dim=-1)
    check(batch._replace(q_latent=latent, q_rope=rope, indices=batch.indices[:, 1:1002]))


def test_rows_past_four_gigabytes():
    check(random_batch(random_cache(4 << 20), 8, 16, 65536))


@pytest.mark.parametrize("plan", [None, *PLANS], ids=str)
def test_a_graph_follows_its_inputs_and_gives_the_same_bits(cache, plan):
    batch = random_batch(cache, 40, 16, 4096)
    out = batch.q_latent.new_empty(batch.q_latent.shape)
    graph = _timing.capture(lambda: [sparse_decode(*batch, out=out, plan=plan) for _ in range(3)])
    for context in (100, 4096, 1500):
        for old, new in zip(batch[:5], random_batch(cache, 40, 16, context)[:5], strict=True):
            old.copy_(new)
        expected = check(batch, plan)
        for _ in range(10):
            out.fill_(torch.nan)
            graph.replay()
            assert torch.equal(out, expected)


@pytest.mark.parametrize(
    ("name", "spoil", "message"),
    [
        ("q_latent", lambda t: t.cpu(), "q_latent must be on a GPU"),
        ("q_latent", lambda t: t[:0], "tokens, not 0"),
        ("q_latent", lambda t: t.repeat(1, 2, 1), "heads, not 32"),
        ("q_rope", lambda t: t.half(), "q_rope must be bfloat16"),
        ("q_rope", lambda t: t.repeat(1, 1, 2)[..., 1:65], "q_rope must have its rows aligned"),
        ("cache", lambda t: t[:, :512], "cache must have size 576"),
        ("cache", lambda t: t[::2], "must be contiguous"),
        ("indices", lambda t: t.long(), "indices must be int32"),
        ("indices", lambda t: t.repeat(1, 2), "indices, not 4096"),
        ("counts", lambda t: t[1:], "counts must have size 4"),
    ],
)
def test_bad_operands_are_refused_by_name(cache, name, spoil, message):
    batch = random_batch(cache, 4, 16, 100)
    with pytest.raises(RuntimeError, match=message):
        sparse_decode(*batch._replace(**{name: spoil(getattr(batch, name))}))


@pytest.mark.parametrize(
    "plan",
    [Plan(1), Plan(1, keeps_rows=True), Plan(2, slots=5), Plan(3), Plan(3, clustered=False), None],
    ids=str,
)
@pytest.mark.parametrize("heads", [16, 8])
def test_small_enough_for_a_sanitizer(heads, plan):
    batch = random_batch(random_cache(4096, "cpu"), 3, heads, 2048)
    batch.counts[:] = torch.tensor([650, 37, 0])
    batch.indices[0, 5] = -1
    out = sparse_decode(*(tensor.cuda() for tensor in batch[:5]), batch.scale, plan=plan)
    assert _timing.relative_error(out.cpu(), reference(batch)) < TOLERANCE


def value_operands(tokens, heads, device="cuda"):
    """As vLLM has them: the weights are a part of kv_b_proj's, and tokens come before heads in memory."""
    latent = torch.randn(tokens, heads, 512, dtype=torch.bfloat16, device=device).transpose(0, 1)
    both = torch.randn(heads, 192 + 256, 512, dtype=torch.bfloat16, device=device)
    return latent, both[:, 192:].mT


@pytest.mark.parametrize("heads", [16, 8])
@pytest.mark.parametrize("tokens", [1, 4, 9, 16, 17, 32, 40, 49, 64])
def test_the_value_product(tokens, heads):
    latent, weights = value_operands(tokens, heads)
    out = latent.new_full((tokens + 1, heads, 256), torch.nan).transpose(0, 1)
    project_values(latent, weights, out=out[:, :tokens])
    torch.testing.assert_close(
        out[:, :tokens].double(), latent.double() @ weights.double(), rtol=2**-8, atol=1e-3
    )
    assert out[:, tokens].isnan().all()


def test_each_kernel_waits_for_the_one_before(cache):
    """Each call's result is the next one's query, and then the product's input."""
    batch, (_, weights) = random_batch(cache, 40, 16, 4096)._replace(scale=1), value_operands(40, 16)
    results = [cache.new_empty(40, 16, 512) for _ in range(3)]
    out = cache.new_empty(16, 40, 256)

    def chain(between=lambda: None):
        for query, result in zip([batch.q_latent, *results], results, strict=False):
            sparse_decode(*batch._replace(q_latent=query), out=result)
            between()
        project_values(results[-1].transpose(0, 1), weights, out=out)

    chain(torch.cuda.synchronize)
    expected, graph = out.clone(), _timing.capture(chain)
    for _ in range(10):
        for tensor in (*results, out):
            tensor.fill_(torch.nan)
        graph.replay()
        assert torch.equal(out, expected)


def test_the_value_product_refuses_by_name():
    latent, weights = value_operands(65, 16)
    out = latent.new_empty(16, 65, 256)
    with pytest.raises(RuntimeError, match="1 to 64 tokens, not 65"):
        project_values(latent, weights, out=out)
    with pytest.raises(RuntimeError, match="weights must be contiguous in its last but one dimension"):
        project_values(latent[:, :4], weights.contiguous(), out=out[:, :4])
    with pytest.raises(RuntimeError, match="out must have size 4"):
        project_values(latent[:, :4], weights, out=out)


def test_a_value_product_small_enough_for_a_sanitizer():
    latent, weights = value_operands(19, 2, "cpu")
    out = project_values(latent.cuda(), weights.mT.cuda().mT, out=latent.new_empty(2, 19, 256, device="cuda"))
    assert _timing.relative_error(out.cpu(), latent.double() @ weights.double()) < TOLERANCE
