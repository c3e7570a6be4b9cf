"""GLM-5.2's configuration and modules, as the real vLLM makes them from an arm's profile."""

import json
import os
import tempfile
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from unittest import mock

import torch
from vllm.config import set_current_vllm_config
from vllm.distributed import (
    destroy_distributed_environment,
    destroy_model_parallel,
    init_distributed_environment,
    initialize_model_parallel,
)
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.entrypoints.common.cli_args import make_arg_parser, validate_parsed_serve_args
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.platforms import current_platform
from vllm.utils.argparse_utils import FlexibleArgumentParser
from vllm.utils.torch_utils import set_default_torch_dtype

from kiln_vllm.small_glm.config import model_config
from kiln_vllm.small_glm.design import SHAPES

PROFILES = json.loads(Path(os.environ["KILN_PROFILES"]).read_text())

_PARSER = make_arg_parser(FlexibleArgumentParser())


def write_config(folder, shape="nvfp4", **changes):
    """A model folder with a published GLM-5.2's config.json and no weights."""
    layers = changes.get("num_hidden_layers", 78)
    design = replace(SHAPES[shape], layers=layers, dense_layers=changes.get("first_k_dense_replace", 3))
    # The stale count is for the tests of that trait to ask for, since stock vLLM would obey it.
    return write_design(folder, design, **{"num_experts": None, **changes})


def write_design(folder, design, **changes):
    """A change to None leaves its key out."""
    config = model_config(design, [0]) | changes
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps({k: v for k, v in config.items() if v is not None}))
    return folder


def parse_args(model, words, parser=_PARSER):
    args = parser.parse_args(["--model", str(model), *words])
    validate_parsed_serve_args(args)
    return args


def engine_config(model, *flags, arm="control", env=None, without=()):
    """What `vllm serve` resolves from the arm's profile, less the flags in `without`, and then `flags`."""
    if not (model / "tokenizer.json").exists():
        flags, without = [*flags, "--skip-tokenizer-init"], [*without, "reasoning_parser"]
    args = parse_args(model, [*PROFILES[arm]["args"], *flags])
    for name in without:
        setattr(args, name, _PARSER.get_default(name))
    with mock.patch.dict(os.environ, PROFILES[arm]["env"] | (env or {})):
        return AsyncEngineArgs.from_cli_args(args).create_engine_config()


@contextmanager
def cpu_rank(config, rank=0, store=None):
    """Make this process one tensor-parallel rank, with its tensors on the CPU."""
    size = config.parallel_config.tensor_parallel_size
    with (
        tempfile.TemporaryDirectory() as scratch,
        mock.patch.object(type(current_platform), "device_type", "cpu"),
        set_current_vllm_config(config),
    ):
        init_distributed_environment(size, rank, f"file://{store or Path(scratch, 'store')}", rank, "gloo")
        initialize_model_parallel(size)
        try:
            yield
        finally:
            destroy_model_parallel()
            destroy_distributed_environment()


def build(config, draft=False, device="meta"):
    """The target or the draft, by default with no memory behind its weights. Call it within `cpu_rank`."""
    model = config.speculative_config.draft_model_config if draft else config.model_config
    with (
        torch.device(device),
        set_default_torch_dtype(torch.bfloat16),
        mock.patch("torch.cuda.Stream"),
        mock.patch("torch.cuda.Event"),
        mock.patch("vllm.model_executor.layers.attention.mla_attention.allocate_shardq_buffers"),
    ):
        return initialize_model(config, model_config=model)


def fill_head(head, seed):
    """Give this rank its share of an output head, and return the whole of it."""
    generator = torch.Generator().manual_seed(seed)
    # Sums of these are exact in float32, whatever their order.
    whole = torch.randint(-4, 5, (head.org_vocab_size, head.embedding_dim), generator=generator) / 8
    head.weight = torch.nn.Parameter(torch.empty_like(head.weight.data, device="cpu"), requires_grad=False)
    head.weight.output_dim = 0
    head.weight_loader(head.weight, whole.bfloat16())
    return whole.bfloat16()
