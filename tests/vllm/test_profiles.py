"""Each arm's profile, as the real vLLM reads it."""

import inspect
import logging
import os
import re
import warnings
from unittest import mock

import pytest
from vllm import envs, logger
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.entrypoints.common.cli_args import make_arg_parser
from vllm.model_executor.layers.quantization.online.fp8 import OnlineLinearBase
from vllm.utils.argparse_utils import FlexibleArgumentParser

from kiln.formats import flags as serve_flags
from tests.vllm.support.glm_in_vllm import PROFILES, build, cpu_rank, engine_config, parse_args, write_config
from tests.vllm.support.targets_in_vllm import TARGETS, machine_of, write_model

RETIRING = re.compile(r"deprecat|will be removed|no longer|redundant", re.IGNORECASE)


def retiring_variables():
    """vLLM marks these only by a comment above their entry."""
    entries = re.findall(r'((?: +#.*\n)+) +"(\w+)":', inspect.getsource(envs))
    return {name for comment, name in entries if RETIRING.search(comment)}


def faults(model, profile, caplog):
    """What is unknown or on its way out in a profile."""
    parser = make_arg_parser(FlexibleArgumentParser())
    flags = {flag: action for action in parser._actions for flag in action.option_strings}
    # By exact name, since argparse would take a flag that has since grown longer as its abbreviation.
    used = [word.partition("=")[0] for word in profile["args"] if word.startswith("--")]
    found = [f"unknown flag {flag}" for flag in used if flag not in flags]
    found += [f"deprecated flag {flag}" for flag in used if flags.get(flag) in parser._deprecated]
    ours = [name for name in profile["env"] if name.startswith("VLLM_")]
    found += [f"unknown variable {name}" for name in ours if name not in envs.environment_variables]
    found += [f"deprecated variable {name}" for name in retiring_variables() & set(ours)]
    if found:
        return found

    logger._print_warning_once.cache_clear()
    with (
        mock.patch.dict(os.environ, profile["env"]),
        mock.patch.object(logging.getLogger("vllm"), "propagate", True),
        warnings.catch_warnings(record=True) as warned,
    ):
        warnings.simplefilter("always")
        try:
            for name in ours:
                getattr(envs, name)
            AsyncEngineArgs.from_cli_args(parse_args(model, profile["args"], parser)).create_engine_config()
        except (ValueError, SystemExit) as error:
            return [f"refused: {error}"]
    said = caplog.messages + [str(each.message) for each in warned if "/vllm/" in each.filename]
    return [message for message in said if RETIRING.search(message)]


@pytest.mark.parametrize("arm", PROFILES)
def test_the_profile_has_nothing_unknown_or_deprecated(glm, arm, caplog):
    assert faults(glm, PROFILES[arm], caplog) == []


@pytest.mark.parametrize("target", TARGETS)
def test_nor_has_any_target(tmp_path, target, caplog):
    with machine_of(target):
        assert faults(write_model(tmp_path, target), TARGETS[target]["profile"], caplog) == []


@pytest.mark.parametrize(
    ("args", "env", "fault"),
    [
        (["--max-num-seq", "64"], {}, "unknown flag --max-num-seq"),
        (["--compilation-config", '{"no_such_key": 1}'], {}, "refused"),
        (["--compilation-config", '{"cudagraph_capture_sizes": [4]}'], {}, "deprecated"),
        ([], {"VLLM_NO_SUCH_THING": "1"}, "unknown variable"),
        ([], {"VLLM_FLASHINFER_ALLREDUCE_BACKEND": "typo"}, "refused"),
    ],
)
def test_a_faulty_profile_is_caught(glm, caplog, args, env, fault):
    found = faults(glm, {"args": [*PROFILES["control"]["args"], *args], "env": env}, caplog)
    assert fault in "\n".join(found)


def test_whatever_this_vllm_deprecates_is_caught(glm, caplog):
    flags = [action.option_strings[0] for action in make_arg_parser(FlexibleArgumentParser())._deprecated]
    profile = {"args": flags, "env": dict.fromkeys(retiring_variables(), "1")}
    assert len(faults(glm, profile, caplog)) == len(flags) + len(profile["env"]) > 0


@pytest.mark.parametrize(
    ("arm", "change"),
    [
        ("stock", {"VLLM_USE_FLASHINFER_SAMPLER"}),
        ("marlin-atomic", {"VLLM_MARLIN_USE_ATOMIC_ADD"}),
        ("attention-fp8", {"quantization_config"}),
        ("sharded-sampling", {"enable_batch_sharded_sampling"}),
        ("block-verification", {"speculative_config"}),
        ("draft-nvfp4", {"KILN_DRAFT_NVFP4"}),
        ("draft-used-rows", {"KILN_DRAFT_USED_ROWS"}),
        ("host-cache", {"kv_offloading_size"}),
    ],
)
def test_an_arm_differs_from_control_by_its_one_change(glm, arm, change):
    ours, control = (
        vars(parse_args(glm, PROFILES[a]["args"])) | PROFILES[a]["env"] for a in (arm, "control")
    )
    assert {name for name in ours | control if ours.get(name) != control.get(name)} == change


@pytest.mark.parametrize(
    "words",
    [
        "-cc.cudagraph_mode=FULL_DECODE_ONLY",
        "-cc.cudagraph_mode=NONE",
        "--enforce-eager",
        "--max-num-batched-tokens=512",
        "--max-num-seqs=8",
        "--speculative-config=None",
    ],
)
def test_a_sites_usual_flags_agree_with_the_default_arms_graphs(glm, words):
    merged = serve_flags.effective(PROFILES["default"]["args"], [words]).words()
    config = AsyncEngineArgs.from_cli_args(parse_args(glm, merged)).create_engine_config()
    sizes = config.compilation_config.prefill_cudagraph_capture_token_sizes or [0]
    assert max(sizes) <= config.scheduler_config.max_num_batched_tokens
    is_off = "cudagraph_mode" in words or "eager" in words
    assert config.compilation_config.cudagraph_mode.has_piecewise_cudagraphs() != is_off


def test_attention_fp8_takes_four_projections_of_the_78_main_layers(tmp_path):
    config = engine_config(write_config(tmp_path), "-tp=1", arm="attention-fp8")
    with cpu_rank(config):
        modules = [*build(config).modules(), *build(config, draft=True).modules()]
    quantized = {m.prefix for m in modules if isinstance(getattr(m, "quant_method", None), OnlineLinearBase)}
    assert quantized == {
        f"model.layers.{layer}.self_attn.{projection}"
        for layer in range(78)
        for projection in ("fused_qkv_a_proj", "q_b_proj", "kv_b_proj", "o_proj")
    }
