"""Every MoE layer gets the exact router. tests/gpu/test_router.py holds its weights to float64."""

import pytest

from kiln_vllm.features.exact_router.router import Router
from kiln_vllm.upstream import MoERunner
from tests.vllm.support.glm_in_vllm import build, cpu_rank, engine_config, write_config


def runners(folder, shape="nvfp4", *flags, **changes):
    config = engine_config(write_config(folder, shape, num_hidden_layers=4, **changes), "-tp=1", *flags)
    with cpu_rank(config):
        models = build(config), build(config, draft=True)
    return [each for model in models for each in model.modules() if isinstance(each, MoERunner)]


@pytest.mark.parametrize(("shape", "backend"), [("nvfp4", "marlin"), ("fp8", "auto")])
def test_the_target_and_the_draft_have_it_and_no_kernel_routes_by_itself(tmp_path, shape, backend):
    found = runners(tmp_path, shape, f"--moe-backend={backend}")
    assert [type(each.router) for each in found] == [Router, Router]
    for each in found:
        assert each.router.e_score_correction_bias is each.gate.e_score_correction_bias
        assert each.router.routed_scaling_factor == 2.5
        assert each.moe_config.require_decomposed_backend


def test_a_model_with_groups_of_experts_keeps_its_router(tmp_path):
    found = runners(tmp_path, n_group=8, topk_group=4)
    assert found
    assert not any(
        isinstance(each.router, Router) or each.moe_config.require_decomposed_backend for each in found
    )
