"""A small GLM's checkpoint in Transformers' own GlmMoeDsa, in float32."""

import json

import torch
from transformers import GlmMoeDsaConfig, GlmMoeDsaForCausalLM

from kiln_vllm.selftest.reference import Reference
from kiln_vllm.small_glm.matrices import dequantize


def in_transformers(folder):
    config, files = json.loads((folder / "config.json").read_text()), Reference(folder)
    del config["quantization_config"], config["num_experts"]
    with torch.device(files.device):
        model = (
            GlmMoeDsaForCausalLM._from_config(GlmMoeDsaConfig(**config), dtype=torch.float32)
            .eval()
            .requires_grad_(False)
        )

    def value(name):
        module, _, part = name.rpartition(".")
        if not module.endswith(".experts"):
            return dequantize(files.load(module)) if part == "weight" else files.load(module)[part]
        names = ["down_proj"] if part == "down_proj" else ["gate_proj", "up_proj"]
        experts = [[f"{module}.{n}.{each}" for each in names] for n in range(config["n_routed_experts"])]
        return torch.stack([torch.cat([dequantize(files.load(each)) for each in one]) for one in experts])

    for name, tensor in model.state_dict().items():
        tensor.copy_(value(name))
    return model
