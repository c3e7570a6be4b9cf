"""The indexer's logits against float64 and DeepGEMM, and its selection against a sort."""

import pytest
import torch

from kiln_kernels import _library, _timing, fused
from kiln_kernels.fused._workload import (
    LONGEST,
    SCORES,
    random_cache,
    random_prompt,
    random_scores,
    random_step,
)

pytestmark = pytest.mark.skipif(not _library.path("fused").exists(), reason="needs the arm fused-decode")

CONTEXTS = [65536, 0, 2049, 100, 2051, 8192, 8195, LONGEST, 30001, 2048]


@pytest.fixture(scope="module")
def cache():
    torch.manual_seed(0)
    return random_cache(4096)


def select(logits, lengths):
    out = torch.full((len(logits), fused.SELECTED), -7, dtype=torch.int32, device="cuda")
    fused.index_top(logits, lengths.view(-1), out)
    return out


def check_selection(selection, logits, lengths):
    for chosen, row, length in zip(selection.long(), logits, lengths.view(-1).tolist(), strict=True):
        if length <= fused.SELECTED:
            assert chosen.tolist() == [*range(length)] + [-1] * (fused.SELECTED - length)
            continue
        assert len(chosen.unique()) == fused.SELECTED and chosen.min() >= 0 and chosen.max() < length
        assert torch.equal(row[chosen].sort(descending=True)[0], row[:length].topk(fused.SELECTED)[0])


@pytest.mark.parametrize("span", fused.SPANS)
def test_logits_and_selection(cache, span):
    step = random_step(cache, CONTEXTS, span)
    logits = step.kiln_logits()
    for token, length in enumerate(step.lengths.view(-1).tolist()):
        if length > fused.SELECTED:
            assert _timing.relative_error(logits[token, :length], step.reference(token)) < 1e-3
    check_selection(select(logits, step.lengths), logits, step.lengths)


def test_logits_are_as_exact_as_deepgemms(cache):
    step = random_step(cache, [30000] * 10, 4)
    ours, theirs = step.kiln_logits(), step.vllm_logits(step.schedule())
    for token in (0, 17, 39):
        exact = step.reference(token)
        error, allowed = (_timing.relative_error(each[token, : len(exact)], exact) for each in (ours, theirs))
        assert error <= 1.1 * allowed


def test_many_short_requests_in_one_stretch(cache):
    step = random_step(cache, [2049 + 5 * i for i in range(63)] + [LONGEST], 1)
    logits = step.kiln_logits()
    for token in range(64):
        exact = step.reference(token)
        assert _timing.relative_error(logits[token, : len(exact)], exact) < 1e-3


@pytest.mark.parametrize(
    "requests",
    [
        [(0, 1)],
        [(2040, 17)],
        [(0, 8384)],
        [(LONGEST - 150, 150)],
        [(30001, 13), (5, 40), (0, 2100), (70002, 1), (9000, 301)],
        [(0, 2051)] * 15 + [(3000, 2003)],  # as many tokens as it takes
    ],
    ids=lambda requests: f"{sum(new for _, new in requests)}-tokens",
)
def test_a_prompts_logits_and_selection(requests):
    prompt = random_prompt(*requests)
    logits = prompt.kiln_logits()
    selection = select(logits, prompt.lengths)
    # Those at which one request ends and the next begins, and some others.
    edges = prompt.starts.diff().nonzero().view(-1)
    tokens = torch.cat(
        [edges, edges + 1, torch.linspace(0, len(logits) - 1, 60, device="cuda").long()]
    ).unique()
    for token in tokens[prompt.lengths[tokens] > fused.SELECTED].tolist():
        exact = prompt.reference(token)
        assert _timing.relative_error(logits[token, : len(exact)], exact) < 1e-3
    check_selection(selection[tokens], logits[tokens], prompt.lengths[tokens])
    assert torch.equal(selection, select(prompt.kiln_logits(), prompt.lengths))


def test_a_prompts_logits_are_written_for_its_keys_and_nowhere_else():
    prompt = random_prompt((2500, 17), (4001, 30))
    logits = torch.full((48, 4096), torch.nan, device="cuda")
    _library.load("fused").prompt_logits(logits[:47, :4000], *prompt[:-1])
    lengths = torch.nn.functional.pad(prompt.lengths.clamp(max=4000), (0, 1))
    assert torch.equal(logits.isfinite(), torch.arange(4096, device="cuda") < lengths[:, None])


def test_a_prompts_logits_are_as_exact_as_deepgemms():
    prompt = random_prompt((30000, 100), (5000, 100))
    ours, theirs = prompt.kiln_logits(), prompt.vllm_logits()
    for token in (0, 101, 199):
        exact = prompt.reference(token)
        error, allowed = (_timing.relative_error(each[token, : len(exact)], exact) for each in (ours, theirs))
        assert error <= 1.1 * allowed


@pytest.mark.parametrize("kind", SCORES)
@pytest.mark.parametrize(
    ("rows", "length"), [(4, 8193), (40, 65536), (40, LONGEST), (170, 40001), (170, 90001)]
)
def test_scores_that_tie(rows, length, kind):
    logits = random_scores(rows, length, kind)[:, : -(-length // 4) * 4]
    lengths = torch.full((rows,), length, dtype=torch.int32, device="cuda")
    check_selection(selection := select(logits, lengths), logits, lengths)
    assert torch.equal(selection, select(logits, lengths))


def sampled(length, width):
    """1 where the kernel takes its sample. With those logits the largest, neither of its bars will do."""
    thread = torch.arange(1024, device="cuda")
    offsets = thread * thread * 0x9E3779B9 % 2**32 * (length // 4096) >> 32
    quads = torch.zeros(width // 4, device="cuda")
    quads[thread * (length // 4) // 1024 + offsets] = 1
    return quads.repeat_interleave(4)


@pytest.mark.parametrize("copies", [1, 10], ids=["decode", "prompt"])
@pytest.mark.parametrize("length", [2049, 8192, 8193, 50001, 70001])
def test_rows_that_mislead_a_sample(length, copies):
    places = torch.arange(length // 64 * 64 + 64.0, device="cuda")
    noise = torch.rand_like(places)
    rows = [0 * places, places, -places, (7 * noise).floor(), 1 + 1e-4 * noise]
    rows += [noise.masked_fill(places % 200 > 0, -torch.inf), noise + 2 * sampled(length, len(places))]
    logits = torch.stack(rows := rows * copies)
    logits[:, length:] = torch.inf
    lengths = torch.full((len(rows),), length, dtype=torch.int32, device="cuda")
    check_selection(select(logits, lengths), logits, lengths)


def test_nan_selects_only_keys_that_exist():
    logits = torch.randn(2, 20000, device="cuda")
    logits[0], logits[1, ::3] = torch.nan, torch.nan
    for chosen in select(logits, torch.tensor([19999, 19999], dtype=torch.int32, device="cuda")):
        assert len(chosen.unique()) == fused.SELECTED and chosen.min() >= 0 and chosen.max() < 19999


def test_a_graph_follows_new_lengths_and_gives_the_same_bits(cache):
    step, results = random_step(cache, [5] * 10, 4), []
    graph = _timing.capture(lambda: results.append(select(step.kiln_logits(), step.lengths)))
    for contexts in (CONTEXTS, CONTEXTS[::-1]):
        step.lengths.copy_(random_step(cache, contexts, 4).lengths)
        graph.replay()
        assert torch.equal(results[-1], select(step.kiln_logits(), step.lengths))


def test_refusals(cache):
    with pytest.raises(RuntimeError, match="1, 2 or 4 tokens, not 3"):
        random_step(cache, [5], 3).kiln_logits()
    step = random_step(cache, [5], 4)
    with pytest.raises(RuntimeError, match="weights must be float32"):
        step._replace(weights=step.weights.bfloat16()).kiln_logits()
    with pytest.raises(RuntimeError, match="queries must have 1 to 64 rows"):
        random_step(cache, [5] * 17, 4).kiln_logits()
