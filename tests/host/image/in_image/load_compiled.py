"""Load what kiln compiled, and compile a Triton and a CuTeDSL kernel. Print what was found as JSON, last."""

import json
import re
from pathlib import Path

import torch
import triton
import triton.language as tl
from cutlass import cute
from flashinfer.jit.comm import gen_trtllm_comm_module
from flashinfer.jit.sampling import gen_sampling_module
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from vllm.utils.flashinfer import has_flashinfer

from kiln_vllm.features.marlin_sm90 import operators as marlin_sm90


def describe(spec, function):
    loaded = hasattr(spec.build_and_load(), function)
    spec.write_ninja()
    variables = dict(re.findall(r"^(\w+) = (.*)$", spec.ninja_path.read_text().replace(" $\n   ", ""), re.M))
    flags = variables["cuda_cflags"].replace("$common_cuda_flags", variables["common_cuda_flags"])
    return {
        "loaded": loaded,
        "path": str(spec.get_library_path()),
        "sources": [Path(source).name for source in spec.sources],
        "flags": flags.replace("-isystem ", "-isystem=").split(),
    }


@triton.jit
def store_one(pointer):
    tl.store(pointer, 1.0)


@cute.kernel
def greet():
    cute.printf("hello")


@cute.jit
def launch():
    greet().launch(grid=(1, 1, 1), block=(1, 1, 1))


def main():
    marlin = marlin_sm90._load()
    kernel = triton.compile(ASTSource(store_one, {"pointer": "*fp32"}), target=GPUTarget("cuda", 90, 32))
    found = {
        "has_flashinfer": has_flashinfer(),
        "flashinfer": {
            "sampling": describe(gen_sampling_module(), "top_p_sampling_from_probs"),
            "trtllm_comm": describe(gen_trtllm_comm_module(), "trtllm_allreduce_fusion"),
        },
        "marlin": [
            name
            for name in ("awq_marlin_repack", "gptq_marlin_repack", "moe_wna16_marlin_gemm")
            if getattr(marlin, name).default.has_kernel_for_dispatch_key(torch.DispatchKey.CUDA)
        ],
        "cutedsl": cute.compile(launch).__cubin__[:4].hex(),
        "triton": list(kernel.metadata_group.values()),
    }
    print(json.dumps(found))


main()
