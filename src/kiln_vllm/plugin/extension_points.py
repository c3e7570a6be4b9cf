"""How vLLM is told of each class that a feature may extend."""

import os
from collections.abc import Callable
from functools import partial

from kiln.errors import KilnError
from kiln.formats.switches import is_on
from kiln_vllm import upstream
from kiln_vllm.plugin import classes
from kiln_vllm.plugin.feature import Feature, installed


def _model(architecture: str) -> Callable[[str], object]:
    """By name, since importing a model can start CUDA, which the API server must not."""
    return lambda name: upstream.ModelRegistry.register_model(architecture, f"{classes.__name__}:{name}")


def _layer(name: str) -> object:
    return upstream.PluggableLayer.register_oot(classes.extended(name), name=name)


def _renderer(name: str) -> None:
    """Not by `register`, which warns in each process that it replaces vLLM's own."""
    upstream.RENDERER_REGISTRY.renderers["hf"] = (classes.__name__, name)


def _reasoner(name: str) -> None:
    for parser in ("glm45", "glm47"):
        upstream.ReasoningParserManager.register_lazy_module(parser, classes.__name__, name)


def _copier(name: str) -> None:
    """Not by `register`, which refuses to replace vLLM's own."""
    upstream.CopyEngineFactory._registry["torch"] = partial(classes.extended, name)


POINTS: dict[str, Callable[[str], object]] = {
    "DeepseekV32ForCausalLM": _model("GlmMoeDsaForCausalLM"),
    "DeepseekV32MTP": _model("DeepseekV32MTPModel"),
    "Glm4MoeMTP": _model("Glm4MoeMTPModel"),
    "GateLinear": _layer,
    "MoERunner": _layer,
    "RoutedExperts": _layer,
    "FlashAttnMLASparseBackend": lambda name: upstream.register_backend(
        upstream.AttentionBackendEnum.FLASH_ATTN_MLA_SPARSE, f"{classes.__name__}.{name}"
    ),
    "DefaultModelLoader": lambda name: upstream.register_model_loader("auto")(classes.extended(name)),
    "HFConfigParser": lambda name: upstream.register_config_parser("hf")(classes.extended(name)),
    "HfRenderer": _renderer,
    "Glm47MoeParserReasoningAdapter": _reasoner,
    "TorchCopyEngine": _copier,
}

# vLLM has no extension point for these. The patch takes the class from `classes`.
PATCHED = {
    "AsyncLLM": "engine-client-classes",
    "InputProcessor": "engine-client-classes",
    "OutputProcessor": "engine-client-classes",
    "AuthenticationMiddleware": "key-guard-class",
    "AnthropicServingMessages": "serving-classes",
    "OpenAIServingChat": "serving-classes",
    "OpenAIServingChatBatch": "serving-classes",
    "OpenAIServingCompletion": "serving-classes",
    "OpenAIServingResponses": "serving-classes",
    "OnlineDerenderer": "serving-classes",
    "DeepseekV32Attention": "glm-layer-classes",
    "DeepseekV2MoE": "glm-layer-classes",
    "MTPSpeculator": "draft-used-rows",
    "Scheduler": "graph-steps",
    "SharedOffloadRegion": "host-cache-region",
}


def require_a_way_in(feature: Feature) -> None:
    """Without one, vLLM would never use the feature's class, and nothing would say so."""
    for name in feature.extends.keys() - POINTS.keys():
        what = f"the feature {feature.name} extends {name}"
        if name not in PATCHED:
            raise KilnError(f"{what}, for which {__name__} has no way into vLLM")
        if PATCHED[name] not in feature.patches:
            raise KilnError(f"{what}, so add {PATCHED[name]} to the patches in its feature.toml")


def register_all() -> None:
    for each in installed().values():
        require_a_way_in(each)
        if each.switch.startswith("VLLM_"):  # vLLM warns of such a variable unless its table has it
            upstream.envs.environment_variables.setdefault(
                each.switch, partial(is_on, each.switch, os.environ)
            )
    for name in dict.fromkeys(name for each in installed().values() for name in each.extends):
        if name in POINTS:
            POINTS[name](name)
