"""Let the real vLLM take its CUDA paths on a machine with no GPU or driver.

Only the hardware's answers are made up. `install` must run before the rest of vLLM is imported,
because modules choose their classes by platform as they load.
"""

import os
import sys
import types

CAPABILITY = {"value": (9, 0)}
"""The GPU to pretend to be."""

ENVIRONMENT = {
    # With no visible device vLLM keeps the real Triton.
    "CUDA_VISIBLE_DEVICES": "",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_HOST_IP": "127.0.0.1",
    "HF_HUB_OFFLINE": "1",
    "VLLM_NO_USAGE_STATS": "1",
}


def install() -> None:
    os.environ.update(ENVIRONMENT)
    _stand_in_for_compiled_operators()

    import vllm.platforms
    from vllm.platforms.cuda import CudaPlatformBase
    from vllm.platforms.interface import DeviceCapability

    class PretendGpu(CudaPlatformBase):
        @classmethod
        def get_device_communicator_cls(cls) -> str:
            return "vllm.distributed.device_communicators.base_device_communicator.DeviceCommunicatorBase"

        @classmethod
        def use_custom_op_collectives(cls) -> bool:
            return False

        @classmethod
        def get_device_capability(cls, device_id: int = 0) -> DeviceCapability:
            return DeviceCapability(*CAPABILITY["value"])

        @classmethod
        def get_device_name(cls, device_id: int = 0) -> str:
            return "NVIDIA H200"

        @classmethod
        def get_device_total_memory(cls, device_id: int = 0) -> int:
            return 141 * 10**9

        @classmethod
        def device_count(cls) -> int:
            return 4

        @classmethod
        def num_compute_units(cls, device_id: int = 0) -> int:
            return 132

        @classmethod
        def is_fully_connected(cls, physical_device_ids: list[int]) -> bool:
            return True

        @classmethod
        def is_pin_memory_available(cls) -> bool:
            return False

    vllm.platforms.current_platform = PretendGpu()

    from vllm.model_executor.models import registry

    # A new process would see no GPU, and would take 15 s to import each model.
    registry._run_in_subprocess = lambda function: function()


def _stand_in_for_compiled_operators() -> None:
    """These libraries cannot load without the driver. vLLM asks them a few questions as it is imported."""
    import torch

    for library in ("_C_stable_libtorch", "vllm_flash_attn._vllm_fa2_C", "vllm_flash_attn._vllm_fa3_C"):
        sys.modules[f"vllm.{library}"] = types.ModuleType(library)
    oldest = {
        "cutlass_scaled_mm_supports_fp8": 89,
        "cutlass_scaled_mm_supports_block_fp8": 90,
        "cutlass_group_gemm_supported": 90,
        "cutlass_scaled_mm_supports_fp4": 100,
    }
    for name, least in oldest.items():
        setattr(torch.ops._C, name, lambda capability, least=least: capability >= least)
    # Layers look this one up as they are built. Nothing runs it.
    torch.ops._C.silu_and_mul = None
