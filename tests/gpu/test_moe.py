"""The NVFP4 expert kernel against float64 and Marlin, on weights that Marlin's own kernel repacked."""

import pytest
import torch

from kiln_kernels import _timing, moe
from kiln_kernels.moe._synthetic import ROUTINGS, random_routes
from tests.gpu.support.expert_layers import HIDDEN, TOP_K, Layer, layer_of, plain_projections, with_scales


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.fixture
def small():
    return layer_of(count=12)


@pytest.mark.parametrize("routing", ROUTINGS)
@pytest.mark.parametrize("tokens", [1, 4, 16, 40, 64, 256])
@pytest.mark.parametrize(("count", "width"), [(168, 512), (256, 512), (168, 256), (256, 256)])
def test_glm_layers(count, width, tokens, routing):
    layer = layer_of(count, width)
    layer.check(*layer.batch(tokens, routing))


@pytest.mark.parametrize("tokens", [1, 2, 7, 8, 9, 15, 16, 17, 31, 32, 33, 40, 63, 64, 65, 255, 256])
def test_all_tokens_on_the_same_experts(small, tokens):
    x, ids, weights = small.batch(tokens)
    small.check(x, ids[:1].repeat(tokens, 1), weights)


def test_nan_in_a_routed_row_reaches_no_other(small):
    x, ids, weights = small.batch(20)
    expected = small.run(x, ids, weights)
    x[17:] = torch.nan
    result = small.run(x, ids, weights)
    assert torch.equal(result[:17], expected[:17])
    assert result[17:].isnan().all()


def test_the_smallest_scales_beside_the_largest(small):
    experts = with_scales(small, 8, 15, 1e4).experts
    for part in experts:
        part.scales.view(torch.uint8)[0, 0, 0] = 126  # or the loader would move them all up the range
    layer = Layer(experts)
    x, ids, weights = layer.batch(16)
    layer.check(x, ids.clamp(min=1), weights)


def test_zero_scales_give_exact_zeros(small):
    layer = with_scales(small, 0, 0, 1)
    down_is_zero = moe.experts(*small.batch(4), small.packed[0], layer.packed[1])
    assert not down_is_zero.any()


def test_a_graph_follows_new_routes_and_gives_the_same_bits():
    layer = layer_of()
    batch = layer.batch(40)
    out = torch.empty_like(batch[0])
    scratch = torch.empty(moe.workspace_bytes(40, TOP_K, HIDDEN, 512), dtype=torch.uint8, device="cuda")

    def three_layers():
        """Each feeds the next through the same memory, so an early start would read the wrong data."""
        moe.experts(*batch, *layer.packed, out=out, workspace=scratch)
        for _ in range(2):
            moe.experts(out, *batch[1:], *layer.packed, out=out, workspace=scratch)

    graph = _timing.capture(three_layers)
    for routing in ROUTINGS * 3:
        for tensor, fresh in zip(batch, layer.batch(40, routing), strict=True):
            tensor.copy_(fresh)
        expected = batch[0]
        for _ in range(3):
            expected = layer.run(expected, *batch[1:])
        assert expected.isfinite().all() and expected.any()
        for _ in range(20):
            graph.replay()
            assert torch.equal(out, expected)


@pytest.mark.parametrize(
    ("count", "width", "tokens"), [(168, 512, 1), (12, 512, 40), (256, 256, 5), (9, 256, 256)]
)
def test_every_path_once_for_the_sanitizer(count, width, tokens):
    """For `compute-sanitizer ... -k sanitizer`: little else runs, and scratch is left as allocated."""
    packed = plain_projections(count, width)
    ids, weights = random_routes(tokens, count, TOP_K, "skewed", "cpu")
    ids[-1, -1] = -1
    batch = [part.cuda() for part in (torch.randn(tokens, 1024).bfloat16(), ids, weights)]
    first, second = (moe.experts(*batch, *packed).cpu() for _ in range(2))
    assert first.isfinite().all() and first.any(dim=1).all()
    assert torch.equal(first, second)


@pytest.mark.parametrize(("tokens", "routing"), [(64, "skewed"), (256, "uniform")])
def test_a_thousand_runs_give_the_same_bits(tokens, routing):
    """Large batches keep the queues to memory full, which is when a stage released too early shows."""
    layer = layer_of()
    batch = layer.batch(tokens, routing)
    expected = layer.run(*batch)
    assert sum((moe.experts(*batch, *layer.packed) != expected).any() for _ in range(1000)) == 0


def test_concurrent_streams(small):
    batches = [small.batch(tokens) for tokens in (4, 40, 64)]
    expected = [small.run(*batch) for batch in batches]
    streams = [torch.cuda.Stream() for _ in batches]
    torch.cuda.synchronize()
    results = []
    for _ in range(10):
        for stream, batch in zip(streams, batches, strict=True):
            with torch.cuda.stream(stream):
                results.append(moe.experts(*batch, *small.packed))
    torch.cuda.synchronize()
    assert all(torch.equal(result, wanted) for result, wanted in zip(results, expected * 10, strict=True))


@pytest.mark.parametrize(
    ("name", "spoil", "message"),
    [
        ("x", lambda x: x.half(), "x must be bfloat16"),
        ("x", lambda x: x.cpu(), "x must be on a GPU"),
        ("x", lambda x: x[:0], "1 to 256 tokens, not 0"),
        ("x", lambda x: x.repeat(65, 1), "1 to 256 tokens, not 260"),
        ("x", lambda x: x[:, :6000], "multiple of 1024 up to 16384, not 6000"),
        ("x", lambda x: x.T.contiguous().T, "x must be contiguous"),
        ("x", lambda x: x.new_empty(x.numel() + 1)[1:].view_as(x), "x must be aligned to 16 bytes"),
        ("topk_ids", lambda ids: ids.long(), "topk_ids must be int32"),
        ("topk_ids", lambda ids: ids.repeat(1, 2), "1 to 8 routes, not 16"),
        ("topk_weights", lambda weights: weights[:3], "topk_weights must have size 4 in dimension 0, not 3"),
        ("topk_weights", lambda weights: weights.cpu(), "topk_weights must be on the same GPU"),
        ("gate_up", lambda p: p._replace(scales=p.scales[:5]), "gate_up scales must have size 12"),
        (
            "down",
            lambda p: p._replace(global_scales=p.global_scales[0]),
            "down global scales must have 1 dim",
        ),
        ("workspace", lambda scratch: scratch[:-1], "workspace must hold"),
    ],
)
def test_bad_operands_are_refused_by_name(small, name, spoil, message):
    names = ("x", "topk_ids", "topk_weights", "gate_up", "down")
    operands = dict(zip(names, (*small.batch(4), *small.packed), strict=True))
    size = moe.workspace_bytes(4, TOP_K, HIDDEN, 512)
    operands["workspace"] = torch.empty(size, dtype=torch.uint8, device="cuda")
    operands["out"] = torch.empty_like(operands["x"])
    operands[name] = spoil(operands[name])
    with pytest.raises(RuntimeError, match=message):
        moe.experts(**operands)
