"""What upstream does with each target's profile, on that target's GPU."""

import functools
import multiprocessing
import os
import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from vllm.config import CompilationMode, CUDAGraphMode
from vllm.model_executor.model_loader.utils import get_model_architecture
from vllm.model_inspection import collect_layer_backends
from vllm.models.deepseek_v32.nvidia.model import DeepseekV32ForCausalLM
from vllm.models.deepseek_v32.nvidia.mtp import DeepseekV32MTP
from vllm.v1.worker.gpu_worker import Worker

from kiln.formats import flags
from tests.vllm.support.glm_in_vllm import build, cpu_rank
from tests.vllm.support.targets_in_vllm import GLM_TARGETS, TARGETS, machine_of, resolved, write_model


@pytest.fixture
def config(request, tmp_path):
    with machine_of(request.param):
        yield resolved(write_model(tmp_path, request.param), request.param)


@pytest.mark.parametrize(
    ("config", "name"), [(name, name) for name in TARGETS], indirect=["config"], ids=TARGETS
)
def test_vllm_takes_as_many_gpus_as_kiln_counts(config, name):
    assert config.parallel_config.world_size == flags.parse(TARGETS[name]["profile"]["args"]).gpus


@pytest.mark.parametrize("config", GLM_TARGETS, indirect=True)
def test_glm_runs_on_the_dsa_model_and_runner_v2_with_three_drafts_and_whole_decode_graphs(config):
    assert issubclass(get_model_architecture(config.model_config)[0], DeepseekV32ForCausalLM)
    assert issubclass(get_model_architecture(config.speculative_config.draft_model_config)[0], DeepseekV32MTP)
    assert config.uniform_decode_query_len == 4
    with mock.patch("vllm.v1.worker.gpu.model_runner.GPUModelRunner") as runner_v2:
        assert Worker._make_model_runner(SimpleNamespace(vllm_config=config, device=None)) is runner_v2()
    assert config.compilation_config.mode == CompilationMode.NONE
    assert config.compilation_config.cudagraph_mode.decode_mode() == CUDAGraphMode.FULL


@pytest.mark.parametrize("config", ["glm-5.2-4xb200"], indirect=True)
def test_blackwell_breaks_the_graphs_of_other_steps(config):
    assert config.compilation_config.use_breakable_cudagraph
    assert config.compilation_config.cudagraph_mode.mixed_mode() == CUDAGraphMode.PIECEWISE


def buffers(*shapes):
    return [torch.empty(shape, dtype=dtype, device="meta") for shape, dtype in shapes]


def backends(model, name):
    """For a process of its own: vLLM caches what it learns of the GPU, and this may be another."""
    for module in [each for key, each in sys.modules.items() if key.startswith("vllm.")]:
        for value in list(vars(module).values()):
            if isinstance(value, type(functools.cache(len))):
                value.cache_clear()
    # It allocates on the GPU as it is imported, and serves no sparse model.
    sys.modules["vllm.v1.attention.backends.mla.cutlass_mla"] = None
    if TARGETS[name]["gpu"]["capability"] == 100:
        os.environ["VLLM_HAS_FLASHINFER_CUBIN"] = "1"  # as docs/build/targets.md has a site do
    with (
        machine_of(name),
        mock.patch("torch.accelerator.current_device_index", return_value=0),
        mock.patch("vllm.v1.worker.workspace._manager", **{"get_simultaneous.side_effect": buffers}),
    ):
        config = resolved(model, name, "-tp=1")
        with cpu_rank(config):
            layers = collect_layer_backends(build(config))
    return {(layer.kind, layer.backend) for layer in layers}


@pytest.mark.parametrize(
    ("name", "attention", "experts"),
    [
        ("glm-5.2-4xh200", "FLASH_ATTN_MLA_SPARSE", "Sm90"),
        ("glm-5.2-fp8-8xh200", "FLASH_ATTN_MLA_SPARSE", "Triton"),
        ("glm-5.2-4xb200", "FLASH_ATTN_MLA_SPARSE_FA4", "TrtLlm"),
    ],
)
def test_the_gpu_has_a_backend_for_every_layer(tmp_path, name, attention, experts):
    heads = 64 // flags.parse(TARGETS[name]["profile"]["args"]).gpus  # one rank's, which decide the backend
    model = write_model(
        tmp_path, name, num_hidden_layers=4, num_attention_heads=heads, num_key_value_heads=heads
    )
    with multiprocessing.get_context("fork").Pool(1) as pool:
        found = pool.apply_async(backends, (model, name)).get(timeout=900)
    assert any(kind == "attention" and attention in backend for kind, backend in found)
    assert any(kind == "moe" and experts in backend for kind, backend in found)


@pytest.mark.parametrize("config", ["generic-hopper"], indirect=True)
def test_the_generic_target_takes_another_model_as_it_is(config):
    assert (config.speculative_config, config.model_config.max_model_len) == (None, 8192)
    assert config.attention_config.backend is None
