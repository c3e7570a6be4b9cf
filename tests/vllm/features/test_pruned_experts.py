import pytest

from tests.vllm.support.glm_in_vllm import build, cpu_rank, engine_config, write_config


def expert_counts(config):
    models = config.model_config, config.speculative_config.draft_model_config
    return {
        count for model in models for count in (model.hf_config.n_routed_experts, model.get_num_experts())
    }


def test_a_stale_num_experts_loses_in_the_target_and_the_draft(tmp_path):
    model = write_config(tmp_path, n_routed_experts=168, num_experts=256, num_hidden_layers=4)
    config = engine_config(model, "-tp=1")
    assert expert_counts(config) == {168}
    with cpu_rank(config):
        for built in build(config), build(config, draft=True):
            shapes = [
                p.shape for name, p in built.named_parameters() if name.endswith(("w2_weight", "gate.weight"))
            ]
            assert [shape[0] for shape in shapes] == [168, 168]


@pytest.mark.parametrize(
    ("routed", "legacy", "expected"), [(168, None, 168), (256, 256, 256), (None, 64, 64)]
)
def test_a_config_that_agrees_with_itself_is_left_alone(tmp_path, routed, legacy, expected):
    model = write_config(tmp_path, n_routed_experts=routed, num_experts=legacy)
    assert expert_counts(engine_config(model)) == {expected}
