"""A vLLM worker whose every step samples one word, so that requests end though no kernel runs."""

import os
from typing import Any

import torch
from cuda.bindings import runtime
from vllm.utils import host_memory
from vllm.v1.kv_offload.cpu.platforms import cuda as offloading
from vllm.v1.outputs import LogprobsTensors
from vllm.v1.worker.gpu_worker import Worker

WORD = 1000


def _fill(tensor: torch.Tensor, values: Any) -> None:
    """By a copy from the host, which is all that the hollow GPU does."""
    tensor.copy_(torch.as_tensor(values).to(tensor.dtype).expand(tensor.shape).contiguous())


class HollowWorker(Worker):
    def init_device(self) -> None:
        from flashinfer.comm import cuda_ipc  # which starts CUDA

        # FlashInfer's all-reduce reaches CUDA's runtime in two ways that a preloaded library does not catch.
        cuda_ipc.find_loaded_library = lambda name: os.environ["LD_PRELOAD"]
        runtime.cudaSetDevice = lambda device: (runtime.cudaError_t.cudaSuccess,)
        # So do HiSparse and the host cache, to pin their memory.
        library = offloading.CudaRTLibrary(os.environ["LD_PRELOAD"])
        offloading._get_cudart = host_memory._cudart = lambda: library
        super().init_device()
        sample, to_host = self.model_runner.sample, LogprobsTensors.to_cpu_nonblocking

        def sample_a_word(hidden_states: torch.Tensor, batch: Any, grammar: Any) -> Any:
            output, sampled, rejected = sample(hidden_states, batch, grammar)
            _fill(output.sampled_token_ids, WORD)
            _fill(sampled, batch.num_computed_tokens_np + batch.num_scheduled_tokens >= batch.prefill_len_np)
            return output, sampled, rejected

        def make_it_certain(tensors: LogprobsTensors) -> Any:
            _fill(tensors.logprob_token_ids, WORD)
            _fill(tensors.logprobs, 0)
            _fill(tensors.selected_token_ranks, 1)
            return to_host(tensors)

        self.model_runner.sample = sample_a_word
        LogprobsTensors.to_cpu_nonblocking = make_it_certain
        # The scheduler then counts the drafts itself, and does not read what no kernel wrote.
        self.model_runner._get_num_drafted_and_verified = lambda batch: (None, None)
