"""The prefill kernel for NVFP4 experts against float64 and Marlin."""

import pytest
import torch

from kiln_kernels import _timing, moe
from kiln_kernels.moe._synthetic import ROUTINGS, random_routes
from tests.gpu.support import expert_layers
from tests.gpu.support.expert_layers import HIDDEN, TOP_K, PrefillLayer, plain_projections, with_scales


def layer_of(*sizes):
    return expert_layers.layer_of(*sizes, kind=PrefillLayer)


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.fixture
def small():
    return layer_of(12, 512)


@pytest.mark.parametrize("routing", ROUTINGS)
@pytest.mark.parametrize("tokens", [257, 1500, 8384])
@pytest.mark.parametrize(("count", "width"), [(168, 512), (256, 512), (168, 256), (256, 256)])
def test_glm_layers(count, width, tokens, routing):
    layer = layer_of(count, width)
    layer.check(*layer.batch(tokens, routing))


@pytest.mark.parametrize("tokens", [*range(1, 170, 8), 16, 32, 160, 320, 321, moe.MAX_PREFILL_TOKENS])
def test_all_tokens_on_the_same_experts(small, tokens):
    """Each width of the instruction, and each way to cut an expert's rows."""
    x, ids, weights = small.batch(tokens)
    small.check(x, ids[:1].repeat(tokens, 1), weights)


def test_a_tokens_bits_do_not_depend_on_the_rest_of_its_batch(small):
    x, ids, weights = small.batch(900)
    x[17:] = torch.nan
    result = small.run(x, ids, weights)
    assert torch.equal(result[:17], small.check(x[:17], ids[:17], weights[:17]))
    assert result[17:].isnan().all()


def test_zero_scales_give_exact_zeros(small):
    zero = with_scales(small, 0, 0, 1)
    assert not moe.prefill(*small.batch(300), small.packed[0], zero.packed[1]).any()


def test_a_graph_follows_new_routes_and_gives_the_same_bits():
    layer = layer_of(168, 512)
    batch = layer.batch(600)
    out = torch.empty_like(batch[0])
    sizes = {
        "workspace": moe.prefill_workspace_bytes(600, TOP_K, HIDDEN, 512),
        "products": TOP_K * out.nbytes,
    }
    scratch = {name: torch.empty(size, dtype=torch.uint8, device="cuda") for name, size in sizes.items()}

    def three_layers():
        """Each feeds the next through the same memory, so an early start would read the wrong data."""
        for x in (batch[0], out, out):
            moe.prefill(x, *batch[1:], *layer.packed, out=out, **scratch)

    graph = _timing.capture(three_layers)
    for routing in ROUTINGS * 3:
        for tensor, fresh in zip(batch, layer.batch(600, routing), strict=True):
            tensor.copy_(fresh)
        expected = batch[0]
        for _ in range(3):
            expected = layer.run(expected, *batch[1:])
        assert expected.isfinite().all() and expected.any()
        for _ in range(20):
            graph.replay()
            assert torch.equal(out, expected)


@pytest.mark.parametrize(("count", "width", "tokens"), [(12, 512, 257), (40, 256, 300)])
def test_every_path_once_for_the_sanitizer(count, width, tokens):
    """For `compute-sanitizer ... -k sanitizer`: little else runs, and scratch is left as allocated."""
    packed = plain_projections(count, width)
    ids, weights = random_routes(tokens, count, TOP_K, "skewed", "cpu")
    ids[-1, -1] = -1
    batch = [part.cuda() for part in (torch.randn(tokens, 1024).bfloat16(), ids, weights)]
    first, second = (moe.prefill(*batch, *packed).cpu() for _ in range(2))
    assert first.isfinite().all() and first.any(dim=1).all()
    assert torch.equal(first, second)


@pytest.mark.parametrize(
    ("count", "tokens", "routing"), [(168, 257, "skewed"), (168, 4000, "uniform"), (8, 300, "uniform")]
)
def test_many_runs_give_the_same_bits(count, tokens, routing):
    """Scratch is spoilt before each, so reading early shows. With few experts, down has to wait for gate."""
    layer = layer_of(count, 512)
    batch = layer.batch(tokens, routing)
    expected = layer.run(*batch)
    assert sum((layer.run(*batch) != expected).any() for _ in range(500)) == 0


def test_concurrent_streams(small):
    """Only some of each call's blocks then run at once."""
    batches = [small.batch(tokens) for tokens in (257, 400, 2000)]
    expected = [small.run(*batch) for batch in batches]
    streams = [torch.cuda.Stream() for _ in batches]
    torch.cuda.synchronize()
    results = []
    for _ in range(10):
        for stream, batch in zip(streams, batches, strict=True):
            with torch.cuda.stream(stream):
                results.append(moe.prefill(*batch, *small.packed))
    torch.cuda.synchronize()
    assert all(torch.equal(result, wanted) for result, wanted in zip(results, expected * 10, strict=True))


@pytest.mark.parametrize(
    ("name", "spoil", "message"),
    [
        ("x", lambda x: x.half(), "x must be bfloat16"),
        ("x", lambda x: x[:0], "1 to 32768 tokens, not 0"),
        ("x", lambda x: x.repeat(8193, 1), "1 to 32768 tokens, not 32772"),
        ("workspace", lambda scratch: scratch[:-1], "workspace must hold"),
        ("products", lambda scratch: scratch[:-1], "products must hold"),
        ("products", lambda scratch: scratch.cpu(), "products must be on the same GPU"),
    ],
)
def test_bad_operands_are_refused_by_name(small, name, spoil, message):
    names = ("x", "topk_ids", "topk_weights", "gate_up", "down")
    operands = dict(zip(names, (*small.batch(4), *small.packed), strict=True))
    operands["out"] = torch.empty_like(operands["x"])
    sizes = moe.prefill_workspace_bytes(4, TOP_K, HIDDEN, 512), TOP_K * operands["x"].nbytes
    operands["workspace"], operands["products"] = (
        torch.empty(size, dtype=torch.uint8, device="cuda") for size in sizes
    )
    operands[name] = spoil(operands[name])
    with pytest.raises(RuntimeError, match=message):
        moe.prefill(**operands)
