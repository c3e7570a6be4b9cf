"""vLLM's real engine and scheduler for an arm, over the ranks of stamping_ranks.py."""

import os
from types import SimpleNamespace
from unittest import mock

from vllm import SamplingParams
from vllm.v1.engine import core
from vllm.v1.request import Request
from vllm.v1.worker.gpu.attn_utils import get_kv_cache_layer_configs
from vllm.v1.worker.worker_base import WorkerBase

from tests.vllm.support.glm_in_vllm import PROFILES, build, cpu_rank, engine_config, write_config
from tests.vllm.support.stamping_ranks import StampingRanks


def describe(folder, layers):
    """What a rank tells the engine of its layers. None of it depends on the number of ranks."""
    config = engine_config(write_config(folder, num_hidden_layers=layers), "-tp=1")
    with cpu_rank(config):
        build(config)
        for module in build(config, draft=True).modules():
            module.is_draft_layer = True
        layouts = WorkerBase.get_supported_kv_cache_layouts(SimpleNamespace(vllm_config=config))
        return SimpleNamespace(folder=folder, layers=get_kv_cache_layer_configs(config), layouts=layouts)


def start(model, arm, blocks, *flags, env=None):
    config = engine_config(model.folder, "--no-enable-extensible-kv-cache", *flags, arm=arm)
    ranks = StampingRanks().holding(config, model.layers, model.layouts, blocks)
    with (
        mock.patch.dict(os.environ, PROFILES[arm]["env"] | (env or {})),
        # An engine expects to have its process to itself, and these would outlast the test.
        mock.patch.multiple(core, enable_envs_cache=mock.DEFAULT, freeze_gc_heap=mock.DEFAULT),
    ):
        return core.EngineCore(config, lambda _: ranks, collect_stats=True), ranks


def ask(engine, name, prompt, tokens, salt=None, **options):
    sampling = SamplingParams(max_tokens=tokens, ignore_eos=True)
    hasher = engine.request_block_hasher
    engine.add_request(
        Request(name, list(prompt), sampling, None, cache_salt=salt, block_hasher=hasher, **options)
    )
