"""For --worker-extension-cls: what each part of the model takes and gives in one long prompt.

Such a prompt has no CUDA graph, so hooks see it. They are there only between the two calls.
"""

from collections import defaultdict
from contextlib import ExitStack
from functools import partial
from typing import Any
from unittest import mock

import torch
from safetensors.torch import save_file

from kiln_vllm.upstream import DeepseekV32DecoderLayer, distributed, get_attention_context

# Steps up to this size are the draft's later passes.
_DECODING = 64


class Recorder:
    def kiln_record(self: Any) -> None:
        self.kiln_recording = _Recording()
        for model in filter(None, (self.get_model(), self.get_draft_model())):
            for layer in model.modules():
                if isinstance(layer, DeepseekV32DecoderLayer):
                    self.kiln_recording.watch(layer)

    def kiln_save(self: Any, path: str) -> None:
        self.kiln_recording.hooks.close()
        if self.rank == 0:
            save_file({name: torch.cat(steps) for name, steps in self.kiln_recording.kept.items()}, path)
        del self.kiln_recording


class _Recording:
    def __init__(self) -> None:
        self.hooks = ExitStack()
        self.kept: dict[str, list[torch.Tensor]] = defaultdict(list)
        self.is_prompt = False

    def watch(self, layer: Any) -> None:
        number, enter = layer.layer_idx, self.hooks.enter_context
        enter(layer.self_attn.register_forward_hook(partial(self._attention, number), with_kwargs=True))
        enter(layer.mlp.register_forward_hook(partial(self._mlp, number)))
        if runner := getattr(layer.mlp, "experts", None):
            route = partial(self._route, number, runner.router.select_experts)
            enter(mock.patch.object(runner.router, "select_experts", route))

    def _keep(self, number: int, **tensors: torch.Tensor) -> None:
        if self.is_prompt:
            for name, tensor in tensors.items():
                self.kept[f"{number}.{name}"].append(tensor.cpu())

    def _attention(self, number: int, layer: Any, _args: Any, given: Any, result: torch.Tensor) -> None:
        x, tokens = given["hidden_states"], len(given["positions"])
        self.is_prompt = tokens > _DECODING
        if not self.is_prompt:
            return
        if len(x) < tokens:  # sequence parallelism
            x = distributed.tensor_model_parallel_all_gather(x, 0)[:tokens]
        self._keep(number, attention_in=x, attention_out=_summed(result))
        if layer.indexer is not None:
            self._keep(number, selected=_selection(layer, tokens))

    def _mlp(self, number: int, layer: Any, given: Any, result: torch.Tensor) -> None:
        if self.is_prompt:
            self._keep(number, mlp_out=_summed(result))
            if not hasattr(layer, "experts"):
                self._keep(number, mlp_in=given[0])

    def _route(self, number: int, select: Any, **given: Any) -> Any:
        weights, chosen = select(**given)
        x, logits = given["hidden_states"], given["router_logits"]
        self._keep(number, mlp_in=x, logits=logits, weights=weights, chosen=chosen)
        return weights, chosen


def _summed(part: torch.Tensor) -> torch.Tensor:
    whole = part.to("cpu", torch.float32)
    torch.distributed.all_reduce(whole, group=distributed.get_tp_group().cpu_group)
    return whole


def _selection(layer: Any, tokens: int) -> torch.Tensor:
    """The positions that each token attends to. Under ShardQ a rank has only its own tokens' rows."""
    rows: torch.Tensor = layer.topk_indices_buffer[:tokens]
    shardq = getattr(get_attention_context(layer.layer_name)[0], "shardq", None)
    if shardq is None:
        return rows
    own = shardq.local_token_ids.long()
    return _summed(torch.zeros_like(rows).index_copy_(0, own, rows[: len(own)])).int()
