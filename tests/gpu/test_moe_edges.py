"""Odd sizes, routes and numbers, which both NVFP4 expert kernels must bear."""

import pytest
import torch

from tests.gpu.support.expert_layers import Layer, PrefillLayer, layer_of, with_scales


@pytest.fixture(params=[Layer, PrefillLayer], ids=["decode", "prefill"])
def kind(request):
    torch.manual_seed(0)
    return request.param


@pytest.fixture
def small(kind):
    return layer_of(12, kind=kind)


@pytest.fixture
def size(kind):
    """Of two numbers of tokens, the one for this kernel."""
    return lambda decode, prefill: prefill if kind is PrefillLayer else decode


@pytest.mark.parametrize(
    ("count", "width", "hidden", "top_k"), [(1, 256, 1024, 1), (5, 768, 2048, 3), (9, 2048, 1024, 6)]
)
@pytest.mark.parametrize("tokens", [(1, 1), (23, 700)], ids=["one", "many"])
def test_other_sizes(kind, size, count, width, hidden, top_k, tokens):
    layer = layer_of(count, width, hidden, kind)
    layer.check(*layer.batch(size(*tokens), top_k=top_k))


@pytest.mark.parametrize("padding", [-1, 12, 2**31 - 1])
def test_padded_rows_give_zeros_whatever_they_hold(small, size, padding):
    x, ids, weights = small.batch(size(40, 400))
    real = size(33, 333)
    ids[real:], ids[5, 2] = padding, padding
    expected = small.check(x, ids, weights)
    x[real:], weights[real:] = torch.nan, torch.nan
    assert torch.equal(small.run(x, ids, weights), expected)
    assert not expected[real:].any()


def test_a_batch_of_nothing_but_padding(small, size):
    x, ids, weights = small.batch(size(4, 300))
    assert not small.run(x, ids.fill_(-1), weights).any()


def test_a_token_may_name_an_expert_twice(small, size):
    x, ids, weights = small.batch(size(20, 300))
    ids[3], ids[4, 1] = 0, ids[4, 0]
    small.check(x, ids, weights)


@pytest.mark.parametrize(
    ("lowest", "highest", "gain"),
    [(8, 126, 4), (126, 126, 1), (1, 7, 3e4), (8, 126, 1e3), (8, 126, 0.03)],
    ids=["whole-range", "largest", "subnormal", "large-global", "small-global"],
)
def test_extreme_scales(small, size, lowest, highest, gain):
    layer = with_scales(small, lowest, highest, gain)
    layer.check(*layer.batch(size(16, 300)))


@pytest.mark.parametrize("factor", [1e-3, 1e4])
def test_extreme_activations(small, size, factor):
    x, ids, weights = small.batch(size(16, 300))
    small.check(x * factor, ids, weights)
