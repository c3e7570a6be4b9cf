"""What the build reads from vLLM's source about flags, held to the real parser and configs."""

import dataclasses
import importlib
import os

import pytest
from vllm import envs
from vllm.entrypoints.common.cli_args import make_arg_parser
from vllm.utils.argparse_utils import FlexibleArgumentParser

from kiln.build.builders import spelling, vllm_source
from kiln.formats.flag_names import NAMES


@pytest.fixture(scope="module")
def source():
    with vllm_source.opened(os.environ["KILN_WHEEL"], []) as opened:
        yield opened


def faults(source, *args, plugin_flags=(), **env):
    return "\n".join(spelling.faults({"args": list(args), "env": env}, plugin_flags, source))


def test_a_forks_flags_would_be_found_as_upstreams_are(source):
    actions = make_arg_parser(FlexibleArgumentParser())._actions
    spellings = [{flag.removeprefix("--") for flag in action.option_strings} for action in actions]
    assert [each for each in spellings if each and not each & {*spelling._flags(source), "help"}] == []


def test_no_real_key_is_refused(source):
    known = {flag: keys for flag in NAMES if (keys := spelling._keys(source, flag))}
    assert {"attention-config", "compilation-config", "speculative-config"} <= known.keys()
    for flag, keys in known.items():
        module = importlib.import_module(f"vllm.config.{flag.removesuffix('-config').replace('-', '_')}")
        (kind,) = [kind for name, kind in vars(module).items() if name.lower() == flag.replace("-", "")]
        assert {field.name for field in dataclasses.fields(kind)} <= keys, flag


def test_no_real_variable_is_refused(source):
    upstreams = list(envs.environment_variables)
    assert faults(source, **dict.fromkeys([*upstreams[::10], "VLLM_SITE_PLUGIN", "NCCL_DEBUG"], "1")) == ""


@pytest.mark.parametrize(
    ("args", "fault"),
    [
        (["--no-block-size"], "cannot be false"),
        (["--block-size"], "--block-size needs a value"),
        (["--made-up"], "list it in pluginFlags"),
    ],
)
def test_what_vllm_would_refuse_is_named(source, args, fault):
    assert fault in faults(source, *args)


def test_a_plugins_flag_and_an_abbreviation_pass(source):
    assert faults(source, "--made-up", "--max-num-seq", "4", plugin_flags=["made-up"]) == ""
