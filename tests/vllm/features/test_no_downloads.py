"""No backend that a Hopper profile selects, on any published shape of checkpoint, needs a download.

Of the image's kernel libraries only FlashInfer fetches files, and which it fetches shows only as a kernel
runs. So any layer that reaches FlashInfer fails here, until its modules are shown to build with no network.
"""

import ast
import inspect
import os
import sys
from dataclasses import replace
from unittest import mock

import pytest
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.model_inspection import collect_layer_backends
from vllm.utils import flashinfer as in_vllm
from vllm.v1.attention.backends.registry import AttentionBackendEnum

from kiln_vllm.small_glm.design import SHAPES
from tests.vllm.support.glm_in_vllm import PROFILES, build, cpu_rank, parse_args, write_design
from tests.vllm.support.targets_in_vllm import GLM_TARGETS, TARGETS

patch = pytest.mark.patch("unquantized-moe-offline")


@pytest.fixture(autouse=True)
def as_in_the_image(monkeypatch):
    """vLLM passes FlashInfer over where it finds no nvcc, and the check's sandbox has none."""
    monkeypatch.setenv("FLASHINFER_NO_DOWNLOAD", "1")
    monkeypatch.setattr(in_vllm, "has_flashinfer", lambda: True)
    cached = [each for each in vars(in_vllm).values() if callable(getattr(each, "cache_clear", None))]
    for function in cached:
        function.cache_clear()
    yield
    for function in cached:
        function.cache_clear()


def classes_named(name):
    if name in AttentionBackendEnum.__members__:
        backend = AttentionBackendEnum[name].get_class()
        return [backend, backend.get_impl_cls()]
    ours = [module for key, module in list(sys.modules.items()) if key.startswith(("vllm.", "kiln_vllm."))]
    return {found for module in ours if inspect.isclass(found := vars(module).get(name))}


def calls_flashinfer(kind):
    """Whether the class, or a function of its module, names anything of FlashInfer's."""
    tree = ast.parse(inspect.getsource(sys.modules[kind.__module__]))
    parts = [
        node
        for node in tree.body
        if isinstance(node, ast.FunctionDef) or getattr(node, "name", "") == kind.__name__
    ]
    calls = [
        ast.unparse(node.func) for part in parts for node in ast.walk(part) if isinstance(node, ast.Call)
    ]
    return any("flashinfer" in name.lower() for name in [kind.__name__, *calls])


def on_flashinfer(folder, shape, profile, *flags):
    design = replace(SHAPES[shape].cut(1, of=4), layers=2)
    words = [*profile["args"], "-tp=1", "--skip-tokenizer-init", "--reasoning-parser=", *flags]
    with mock.patch.dict(os.environ, profile["env"]):
        args = parse_args(write_design(folder, design), words)
        config = AsyncEngineArgs.from_cli_args(args).create_engine_config()
        with cpu_rank(config):
            models = [build(config, draft) for draft in (False, True)]
    layers = [each for model in models for each in collect_layer_backends(model)]
    assert {"attention", "linear", "moe"} == {layer.kind for layer in layers}
    names = {layer.backend for layer in layers} - {"unquantized", "DEEPSEEK_V32_INDEXER"}
    assert all(map(classes_named, names)), f"one of {names} names no class, so nothing is known of it"
    return sorted(name for name in names if any(map(calls_flashinfer, classes_named(name))))


@pytest.mark.parametrize(
    "shape", [pytest.param(shape, marks=[patch] * (shape in ("nvfp4", "mixed"))) for shape in SHAPES]
)
def test_the_default_profile_needs_no_download(tmp_path, shape):
    assert on_flashinfer(tmp_path, shape, PROFILES["default"]) == []


@pytest.mark.parametrize("arm", sorted(PROFILES.keys() - {"default", "sharded-sampling"}))
def test_no_other_arm_does(tmp_path, arm):
    assert on_flashinfer(tmp_path, "nvfp4", PROFILES[arm]) == []


@pytest.mark.parametrize("name", [name for name in GLM_TARGETS if TARGETS[name]["gpu"]["capability"] == 90])
def test_no_hopper_target_does_on_fp8(tmp_path, name):
    assert on_flashinfer(tmp_path, "fp8", TARGETS[name]["profile"]) == []


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_the_backend_that_vllm_prefers_is_caught_and_does_download(tmp_path):
    draft = '{"method": "mtp", "num_speculative_tokens": 3, "moe_backend": "flashinfer_cutedsl"}'
    with mock.patch.object(in_vllm, "has_flashinfer_cubin", lambda: True):
        found = on_flashinfer(tmp_path, "nvfp4", PROFILES["default"], "--speculative-config", draft)
    assert found == ["FlashInferCuteDSLSm90Experts"]

    from flashinfer.jit.moe_utils import gen_moe_utils_module

    with pytest.raises(RuntimeError, match=r"checksums\.txt"):
        gen_moe_utils_module()
