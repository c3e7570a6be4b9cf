"""What upstream does for GLM-5.2 without a patch. A vLLM that loses any of it fails here."""

from types import SimpleNamespace
from unittest import mock

import pytest
from vllm.config import CompilationMode
from vllm.model_executor.model_loader.utils import get_model_architecture
from vllm.models.deepseek_v32.nvidia.model import DeepseekV32ForCausalLM
from vllm.models.deepseek_v32.nvidia.mtp import DeepseekV32MTP
from vllm.v1.worker.gpu_worker import Worker

from tests.vllm.support.glm_in_vllm import engine_config, write_config
from tests.vllm.support.pretend_gpu import CAPABILITY


@pytest.fixture(params=[(9, 0), (10, 0)], ids=["sm90", "sm100"])
def gpu(request, monkeypatch):
    monkeypatch.setitem(CAPABILITY, "value", request.param)


@pytest.fixture(params=["nvfp4", "fp8"])
def model(request, tmp_path):
    return write_config(tmp_path, request.param)


def resolved(model, mtp, **env):
    """With none of the profile's graph settings, so that what shows is upstream's choice."""
    without = ["compilation_config", "attention_backend", "moe_backend"] + (
        [] if mtp else ["speculative_config"]
    )
    return engine_config(model, without=without, env=env)


@pytest.mark.parametrize("mtp", [True, False], ids=["mtp", "no-mtp"])
def test_glm_runs_on_the_dsa_model_and_runner_v2_with_breakable_graphs(gpu, model, mtp):
    config = resolved(model, mtp)
    assert issubclass(get_model_architecture(config.model_config)[0], DeepseekV32ForCausalLM)
    assert (config.speculative_config is not None) == mtp
    if mtp:
        assert issubclass(
            get_model_architecture(config.speculative_config.draft_model_config)[0], DeepseekV32MTP
        )
    with mock.patch("vllm.v1.worker.gpu.model_runner.GPUModelRunner") as runner_v2:
        assert Worker._make_model_runner(SimpleNamespace(vllm_config=config, device=None)) is runner_v2()
    assert config.compilation_config.use_breakable_cudagraph
    assert config.compilation_config.mode == CompilationMode.NONE
    assert config.compilation_config.cudagraph_mode.has_full_cudagraphs()


@pytest.mark.parametrize("mtp", [True, False], ids=["mtp", "no-mtp"])
def test_breakable_graphs_can_be_switched_off(gpu, model, mtp):
    config = resolved(model, mtp, VLLM_USE_BREAKABLE_CUDAGRAPH="0")
    assert not config.compilation_config.use_breakable_cudagraph
