import pytest
from vllm.model_executor.layers.fused_moe import fused_moe

from kiln_vllm.features.expert_tiles.tiles import TILES, as_config


@pytest.mark.patch("bf16-expert-tiles")
def test_the_mtp_layers_experts_get_kilns_tiles():
    assert fused_moe.get_moe_configs(168, 512, None)[40] == as_config(TILES[168, 512][40])


def test_fp8_experts_do_not():
    assert fused_moe.get_moe_configs(168, 512, "fp8_w8a8") is None
