"""How vLLM is told of each class that a feature may extend."""

import os
from collections.abc import Callable
from functools import partial

from kiln.errors import KilnError
from kiln.formats.switches import is_on
from kiln_vllm import upstream
from kiln_vllm.plugin import classes
from kiln_vllm.plugin.feature import installed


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


def _through_a_patch(name: str) -> None:
    """vLLM has no extension point for it. The feature's patch takes the class from `classes`."""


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
    "AsyncLLM": _through_a_patch,
    "InputProcessor": _through_a_patch,
    "OutputProcessor": _through_a_patch,
    "AuthenticationMiddleware": _through_a_patch,
    "AnthropicServingMessages": _through_a_patch,
    "OpenAIServingChat": _through_a_patch,
    "OpenAIServingChatBatch": _through_a_patch,
    "OpenAIServingCompletion": _through_a_patch,
    "OpenAIServingResponses": _through_a_patch,
    "OnlineDerenderer": _through_a_patch,
    "DeepseekV32Attention": _through_a_patch,
    "DeepseekV2MoE": _through_a_patch,
    "MTPSpeculator": _through_a_patch,
    "Scheduler": _through_a_patch,
}


def register_all() -> None:
    for each in installed().values():
        if each.switch.startswith("VLLM_"):  # vLLM warns of such a variable unless its table has it
            upstream.envs.environment_variables.setdefault(
                each.switch, partial(is_on, each.switch, os.environ)
            )
    extenders = {name: feature.name for feature in installed().values() for name in feature.extends}
    for name, feature in extenders.items():
        if name not in POINTS:
            raise KilnError(
                f"the feature {feature} extends {name}, for which {__name__} has no way into vLLM"
            )
        POINTS[name](name)
