"""Compute the MTP layer's experts only for the rows that a draft is sampled from.

The draft's first pass takes every token of the step, to fill its KV cache. That is done before the experts,
and of what follows them vLLM reads one row for each request.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from kiln_vllm.plugin.feature import feature_of
from kiln_vllm.upstream import CUDAGraphMode, MTPSpeculator

FEATURE = feature_of(__name__)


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
        is_glm = type(model).__name__ == "DeepseekV32MTP" and len(model.model.layers) == 1
        objection = None if is_glm else "the draft is not GLM-5.2's one MTP layer"
        if FEATURE.can_run(self.vllm_config) and FEATURE.suits(objection):
            [layer] = model.model.layers.values()
            self.experts = layer.mtp_block.mlp
            FEATURE.report_active("the draft's first pass computes experts for one row of each request")
        return model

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
        given = (attn_metadata, slot_mappings, num_tokens_across_dp, cudagraph_runtime_mode)
        run = partial(super()._prefill, num_reqs, num_tokens, *given, *args, **kwargs)
        # A piecewise graph is replayed for any number of requests. vLLM pads their rows with zeros.
        count = self.max_num_reqs if cudagraph_runtime_mode == CUDAGraphMode.PIECEWISE else num_reqs
        if self.experts is None or count >= num_tokens:
            run()
            return
        # A view, so that a graph reads each step's own rows.
        with only_rows(self.experts, self.last_token_indices[:count], of=num_tokens):
            run()
