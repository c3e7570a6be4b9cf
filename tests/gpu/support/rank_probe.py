"""For --worker-extension-cls: has rank 0 log which all-reduce each size of batch took.

vLLM imports this in each rank before it builds the model, and reports none of this itself.
"""

import functools

import flashinfer.comm
from vllm.distributed import get_tensor_model_parallel_rank
from vllm.models.common.ops import fused_allreduce_rms_norm as fused
from vllm.models.deepseek_v32 import attention
from vllm.models.deepseek_v32.nvidia import model


class Probe:
    pass


@functools.cache
def _say(path, tokens):
    if get_tensor_model_parallel_rank() == 0:
        print(f"\nprobe: {path} {tokens}", flush=True)


def _watch(owner, name, describe):
    original = getattr(owner, name)

    def watched(*args, **kwargs):
        _say(*describe(*args, **kwargs))
        return original(*args, **kwargs)

    setattr(owner, name, watched)


def _flashinfer(**call):
    kernel = "one-shot" if call.get("use_oneshot") else "two-shot"
    return kernel if "rms_gamma" in call else "with-no-norm", len(call["input"])


_watch(flashinfer.comm, "allreduce_fusion", _flashinfer)
_watch(fused, "tensor_model_parallel_all_reduce", lambda hidden: ("unfused", len(hidden)))
_watch(model, "sp_reduce_scatter", lambda hidden: ("sequence-parallel", len(hidden)))
_watch(
    attention,
    "unshard_out",
    lambda _, split, __: ("shardq" + "-beside-decoding" * bool(split.num_decode_tokens), 0),
)
