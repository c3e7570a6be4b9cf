"""Each target's default arm, as the real vLLM resolves it on that target's GPU."""

import json
import os
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.platforms import current_platform

from kiln.formats import flags
from kiln_vllm.small_glm.tokenizer import build_tokenizer, save_tokenizer
from tests.vllm.support.glm_in_vllm import parse_args, write_config
from tests.vllm.support.pretend_gpu import CAPABILITY

TARGETS = json.loads(Path(os.environ["KILN_TARGETS"]).read_text())
GLM_TARGETS = [name for name, target in TARGETS.items() if target["model"].startswith("GLM-5.2")]

# The sizes of HuggingFaceTB/SmolLM2-135M-Instruct.
SMALL_LLAMA = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "dtype": "bfloat16",
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "num_hidden_layers": 30,
    "max_position_embeddings": 8192,
    "vocab_size": 49152,
}


def write_model(folder, name, **changes):
    """The config and tokenizer of a model that the target is for."""
    if name in GLM_TARGETS:
        write_config(folder, "fp8" if "FP8" in TARGETS[name]["model"] else "nvfp4", **changes)
    else:
        (folder / "config.json").write_text(json.dumps(SMALL_LLAMA))
    save_tokenizer(build_tokenizer(4096), folder)
    return folder


@contextmanager
def machine_of(name):
    target = TARGETS[name]
    count = flags.parse(target["profile"]["args"]).gpus
    with (
        mock.patch.dict(CAPABILITY, value=divmod(target["gpu"]["capability"], 10)),
        mock.patch.object(type(current_platform), "device_count", classmethod(lambda cls: count)),
        mock.patch.dict(os.environ, target["profile"]["env"]),
    ):
        # Inside an image, the environment starts as that image's target's.
        for variable in {name for each in TARGETS.values() for name in each["profile"]["env"]}:
            if variable not in target["profile"]["env"]:
                os.environ.pop(variable, None)
        yield


def resolved(model, name, *more):
    """Call it within `machine_of`."""
    args = parse_args(model, [*TARGETS[name]["profile"]["args"], *more])
    return AsyncEngineArgs.from_cli_args(args).create_engine_config()
