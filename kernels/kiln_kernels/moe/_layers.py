"""One vLLM expert layer outside any model, so that the benchmark times the very code that serves."""

import contextlib
import os
import tempfile
from collections.abc import Callable, Iterator

import torch
from vllm import distributed
from vllm.config import KernelConfig, VllmConfig, set_current_vllm_config
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.fused_moe import FusedMoEFactory
from vllm.model_executor.layers.quantization.modelopt import ModelOptNvFp4Config
from vllm.plugins import load_general_plugins
from vllm.v1.worker.workspace import init_workspace_manager, reset_workspace_manager

from kiln_kernels.moe._synthetic import Experts

_SWITCHES = ("VLLM_GLM52_SM90_FUSED_MOE", "VLLM_GLM52_SM90_PREFILL_MOE")

# Called with x, topk_weights and topk_ids.
Layer = Callable[[torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor]


@contextlib.contextmanager
def serving(device: str = "cuda") -> Iterator[None]:
    """The state that vLLM's worker keeps around its layers."""
    # Even a group of one process listens on a socket, which has no business on the network.
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    load_general_plugins()
    config = VllmConfig()
    with tempfile.TemporaryDirectory() as folder, set_current_vllm_config(config):
        distributed.init_distributed_environment(1, 0, f"file://{folder}/group", 0, backend="gloo")
        distributed.initialize_model_parallel()
        init_workspace_manager(torch.device(device))
        try:
            with set_forward_context(None, config), torch.no_grad():
                yield
        finally:
            reset_workspace_manager()
            distributed.destroy_model_parallel()
            distributed.destroy_distributed_environment()


def load(backend: str, experts: Experts, top_k: int) -> Layer:
    """A layer that holds these experts, through "marlin", "humming" or "kiln"."""
    count, hidden, packed_width = experts.down.codes.shape
    # Whatever the image's own switches say. kiln's plugin reads them as the layer is made.
    os.environ.update(dict.fromkeys(_SWITCHES, "1" if backend == "kiln" else "0"))
    config = VllmConfig(kernel_config=KernelConfig(moe_backend="marlin" if backend == "kiln" else backend))
    with set_current_vllm_config(config), experts.down.codes.device:
        layer = FusedMoEFactory(
            num_experts=count,
            top_k=top_k,
            hidden_size=hidden,
            intermediate_size=2 * packed_width,
            params_dtype=torch.bfloat16,
            quant_config=ModelOptNvFp4Config(is_checkpoint_nvfp4_serialized=True),
            prefix="experts",
        ).routed_experts
    for name, part in (("w13", experts.gate_up), ("w2", experts.down)):
        getattr(layer, f"{name}_weight").data.copy_(part.codes)
        getattr(layer, f"{name}_weight_scale").data.copy_(part.scales)
        getattr(layer, f"{name}_weight_scale_2").data.view(count, -1).copy_(part.global_scales[:, None])
        getattr(layer, f"{name}_input_scale").data.fill_(1.0)
    with set_current_vllm_config(config):
        layer.quant_method.process_weights_after_loading(layer)
    if backend == "kiln" and not getattr(layer.quant_method.moe_kernel.fused_experts, "decode_tokens", None):
        raise SystemExit("error: vLLM would not use kiln's kernel for this layer; its report above says why")
    forward: Layer = layer.forward_modular
    return forward
