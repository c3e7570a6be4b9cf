"""Cut the logits that verify a step's drafts to their nucleus with FlashInfer's AIR top-p."""

import functools

import torch
from vllm import envs
from vllm.logger import init_logger
from vllm.v1.sample.ops.topk_topp_sampler import flashinfer_sampler_supported

from kiln_vllm import switches

logger = init_logger("vllm.kiln.air_top_p")

SWITCH = "KILN_AIR_TOP_P"
# vLLM's is faster on fewer. More would cost memory, since this takes two copies of the logits.
ROWS = range(17, 65)


@functools.cache
def _is_usable() -> bool:
    if not switches.is_on(SWITCH):
        return False
    if envs.VLLM_BATCH_INVARIANT or not flashinfer_sampler_supported():
        why = "so is VLLM_BATCH_INVARIANT" if envs.VLLM_BATCH_INVARIANT else "FlashInfer's sampler is off"
        logger.warning("%s is set, but %s: falling back to vLLM's top-p", SWITCH, why)
        return False
    logger.info("Using FlashInfer's AIR top-p for %d to %d rows of logits", ROWS[0], ROWS[-1])
    return True


def takes(logits: torch.Tensor, top_k: torch.Tensor | None) -> bool:
    return _is_usable() and top_k is None and len(logits) in ROWS


def cut(logits: torch.Tensor, top_p: torch.Tensor) -> torch.Tensor:
    """In place. Every rank gets the same result, and tokens that tie at the nucleus's edge all stay."""
    from flashinfer import sampling

    kept = sampling.top_p_renorm_probs(sampling.softmax(logits), top_p, is_deterministic=True)
    # A row whose top-p is 1 keeps even the tokens whose chance rounds to nothing.
    return logits.masked_fill_(kept <= -top_p.floor()[:, None], -torch.inf)
