"""Compute the MTP layer's experts only for the rows that a draft is sampled from.

The draft's first pass takes every token of the step, to fill its KV cache. That is done before the experts,
and of what follows them vLLM reads one row for each request.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from vllm.config import CUDAGraphMode
from vllm.logger import init_logger
from vllm.v1.worker.gpu.spec_decode.mtp.speculator import MTPSpeculator

from kiln_vllm import switches

logger = init_logger("vllm.kiln.draft_rows")

SWITCH = "KILN_DRAFT_USED_ROWS"


@contextmanager
def only_rows(module: torch.nn.Module, rows: torch.Tensor, of: int) -> Iterator[None]:
    """The module computes these rows of its input, and gives zeros for the others."""

    def spread(_module: Any, _inputs: Any, result: torch.Tensor) -> torch.Tensor:
        return result.new_zeros(of, result.size(1)).index_copy_(0, rows, result)

    with (
        module.register_forward_pre_hook(lambda _, inputs: inputs[0].index_select(0, rows)),
        module.register_forward_hook(spread),
    ):
        yield


class UsedRowsSpeculator(MTPSpeculator):
    experts: torch.nn.Module | None = None

    def load_draft_model(self, *args: Any, **kwargs: Any) -> torch.nn.Module:
        model = super().load_draft_model(*args, **kwargs)
        if obstacle := self._obstacle(model):
            logger.warning_once("%s is set, but falling back to every row: %s", SWITCH, obstacle)
        else:
            [layer] = model.model.layers.values()
            self.experts = layer.mtp_block.mlp
            logger.info_once("The draft's first pass computes experts only for the rows that it samples from")
        return model

    def _obstacle(self, model: torch.nn.Module) -> str | None:
        parallel = self.vllm_config.parallel_config
        if type(model).__name__ != "DeepseekV32MTP" or len(model.model.layers) != 1:
            return "the draft is not GLM-5.2's one MTP layer"
        # Each of these shares out or counts the step's rows.
        if parallel.data_parallel_size > 1 or parallel.prefill_context_parallel_size > 1:
            return "data or prefill context parallelism is on"
        if parallel.enable_expert_parallel:
            return "expert parallelism is on"
        return None

    def _prefill(
        self,
        num_reqs: int,
        num_tokens: int,
        attn_metadata: Any,
        slot_mappings: Any,
        num_tokens_across_dp: torch.Tensor | None,
        cudagraph_runtime_mode: Any = CUDAGraphMode.NONE,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        def run() -> None:
            given = (attn_metadata, slot_mappings, num_tokens_across_dp, cudagraph_runtime_mode)
            MTPSpeculator._prefill(self, num_reqs, num_tokens, *given, *args, **kwargs)

        # A piecewise graph is replayed for any number of requests. vLLM pads their rows with zeros.
        count = self.max_num_reqs if cudagraph_runtime_mode == CUDAGraphMode.PIECEWISE else num_reqs
        if self.experts is None or count >= num_tokens:
            run()
            return
        # A view, so that a graph reads each step's own rows.
        with only_rows(self.experts, self.last_token_indices[:count], of=num_tokens):
            run()


def speculator_class(chosen: type) -> type:
    """The class that drafts, given the one that vLLM chose."""
    if not switches.is_on(SWITCH):
        return chosen
    if chosen is MTPSpeculator:
        return UsedRowsSpeculator
    logger.warning_once("%s is set, but falling back to every row: the draft is not one MTP layer", SWITCH)
    return chosen
