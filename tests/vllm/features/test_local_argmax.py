import pytest
import torch

from tests.vllm.support.cpu_ranks import on_each_rank
from tests.vllm.support.glm_in_vllm import build, engine_config, fill_head, write_config

# Not a multiple of 64, so that the last rank holds padding.
SMALL = {"vocab_size": 1000, "num_hidden_layers": 4}
GLM4 = {"architectures": ["Glm4MoeForCausalLM"], "model_type": "glm4_moe", "head_dim": 128}
GLM4_FLAGS = ["--attention-backend=TRITON_ATTN"]


@pytest.mark.parametrize(
    ("changes", "flags", "draft_class"),
    [
        pytest.param({}, [], "DeepseekV32MTP", id="GLM-5.2"),
        pytest.param(GLM4, GLM4_FLAGS, "Glm4MoeMTP", id="GLM-4"),
    ],
)
def test_four_ranks_draft_the_argmax_of_the_whole_vocabulary(tmp_path, changes, flags, draft_class):
    config = engine_config(write_config(tmp_path, **SMALL, **changes), *flags)
    assert config.speculative_config.use_local_argmax_reduction

    def draft():
        model = build(config, draft=True)
        head = fill_head(model.model.layers["4"].shared_head.head, seed=1)
        states = (torch.randint(-2, 3, (10, 6144), generator=torch.Generator().manual_seed(2)) / 4).bfloat16()
        expected = (states.float() @ head.float().T).bfloat16().argmax(-1)
        return type(model).__name__, model.get_top_tokens(states).tolist(), expected.tolist()

    for name, tokens, expected in on_each_rank(config, draft):
        assert (name, tokens) == (draft_class, expected)
        assert len({token // 256 for token in tokens}) > 1, "the winners should come from several ranks"
