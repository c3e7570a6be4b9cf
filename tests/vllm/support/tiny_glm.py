"""Each published shape at widths that a CPU writes in a second."""

from dataclasses import replace

from kiln_vllm.small_glm.design import SHAPES

SIZES = {"hidden": 512, "heads": 4, "q_rank": 128, "kv_rank": 128, "experts": 16, "vocabulary": 2048}


def tiny(shape, **changes):
    return replace(SHAPES[shape], **{**SIZES, "dense_width": 256, "expert_width": 128, **changes})
