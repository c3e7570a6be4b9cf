from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from vllm.v1.worker.gpu.sample import logprob

CHOSEN = [[5, 0, 99], [], [7]]


@pytest.mark.patch("chosen-logprobs")
@pytest.mark.parametrize("top", [0, 2, 5])
@pytest.mark.parametrize("logits_mode", [False, True])
def test_each_row_gets_its_chosen_tokens_or_the_likeliest_with_no_kernel_for_it(top, logits_mode):
    logits = torch.randn(4, 100, generator=torch.Generator().manual_seed(0)) * 5
    sampled, rows = torch.tensor([1, 2, 3, 4]), torch.tensor([2, 0, 0, 1], dtype=torch.int32)
    state = SimpleNamespace(
        num_token_ids=SimpleNamespace(gpu=torch.tensor(list(map(len, CHOSEN)), dtype=torch.int32)),
        # A request's row keeps the tokens of those before it.
        token_ids=SimpleNamespace(gpu=torch.tensor([(each + [42] * 8)[:8] for each in CHOSEN]).int()),
    )
    with mock.patch.object(logprob, "_fill_logprob_token_ids_kernel", None):
        found = logprob.compute_topk_scores(logits, top, sampled, None, state, rows, 3, logits_mode)
    scores = logits if logits_mode else logits.log_softmax(1)
    for row, request in enumerate(rows):
        tokens = [int(sampled[row]), *(CHOSEN[request] or logits[row].topk(top).indices.tolist())]
        unused = 1 + max(top, 3) - len(tokens)
        assert found.logprob_token_ids[row].tolist() == tokens + [0] * unused
        expected = [*scores[row, tokens].tolist(), *[-torch.inf] * unused]
        assert found.logprobs[row].tolist() == pytest.approx(expected, abs=1e-4)
