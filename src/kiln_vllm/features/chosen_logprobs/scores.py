"""The scores of a batch in which some request has `logprob_token_ids`, in torch's own operators."""

from typing import Any

import torch


def with_chosen(
    sampled: Any, logits: torch.Tensor, top: int, state: Any, rows: torch.Tensor, most: int
) -> Any:
    """Add columns to the `sampled` tokens' scores: a row's chosen tokens if it has any, or else its `top`.

    `state` holds each request's chosen tokens, `rows` each row's request, and `most` the longest choice.
    """
    width, rows = max(top, most), rows.long()
    counts = state.num_token_ids.gpu[rows].unsqueeze(1)
    chosen = torch.nn.functional.pad(state.token_ids.gpu[rows, :most].long(), (0, width - most))
    likeliest = torch.nn.functional.pad(logits.topk(top).indices, (0, width - top))
    is_used = torch.arange(width, device=logits.device) < torch.where(counts > 0, counts, top)
    tokens = torch.where(counts > 0, chosen, likeliest) * is_used
    # Log-probabilities differ as their logits do, so the sampled token's gives all the others.
    own = sampled.logprob_token_ids
    shift = sampled.logprobs - logits.gather(1, own.long().clamp(min=0)).float()
    scores = (logits.gather(1, tokens).float() + shift).masked_fill(~is_used, -torch.inf)
    return sampled._replace(
        logprob_token_ids=torch.cat((own, tokens.to(own.dtype)), 1),
        logprobs=torch.cat((sampled.logprobs, scores), 1),
    )
