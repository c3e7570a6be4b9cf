"""The entry point's command line, and kiln's reading of flags, held to the real `vllm serve`."""

import json
import shlex
import sys
from argparse import BooleanOptionalAction
from pathlib import Path

import pytest
from vllm.entrypoints.cli import main as vllm_main
from vllm.entrypoints.cli.serve import ServeSubcommand
from vllm.entrypoints.common.cli_args import make_arg_parser
from vllm.utils.argparse_utils import FlexibleArgumentParser

from kiln.errors import UsageError
from kiln.formats import flag_names, flags
from kiln_vllm.entrypoint import arguments

GRAPHS = {"mode": 0, "cudagraph_capture_sizes": [1, 2], "pass_config": {"fuse_allreduce_rms": True}}
DRAFT = {"method": "mtp", "num_speculative_tokens": 3}
PROFILE = [
    *("--tensor-parallel-size", "4", "--max-model-len", "196608", "--served-model-name", "glm"),
    *("--async-scheduling", "--enable-prefix-caching", "--disable-log-stats"),
    *("--compilation-config", json.dumps(GRAPHS), "--speculative-config", json.dumps(DRAFT)),
]


@pytest.fixture(scope="module")
def vllm_serve():
    """What `vllm serve WORDS` would start the server with. Its parser is slow to make, so it is kept."""
    made = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(FlexibleArgumentParser, "parse_args", lambda parser: made.append(parser) or sys.exit())
        patch.setattr("vllm.entrypoints.common.startup.cli_env_setup", lambda: None)
        patch.setattr(sys, "argv", ["vllm", "serve"])
        with pytest.raises(SystemExit):
            vllm_main.main()

    def parse(words):
        args = made[0].parse_args(["serve", *words])
        assert args.dispatch_function is ServeSubcommand.cmd
        return args

    return parse


@pytest.fixture
def start(vllm_serve, tmp_path, monkeypatch):
    """start(arguments, site.yaml's contents) is what the image would serve with."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))

    def start(user, config=None):
        if config is not None:
            Path("site.yaml").write_bytes(config if isinstance(config, bytes) else config.encode())
            user += " --config site.yaml"
        return vllm_serve(arguments.words(arguments.resolve(PROFILE, shlex.split(user))))

    return start


def graphs(args):
    config = args.compilation_config
    return config.mode, config.cudagraph_capture_sizes, config.pass_config.fuse_allreduce_rms


@pytest.mark.parametrize("user", ["m", "--model m", "--seed 1 --model=m", "--enforce-eager m"])
def test_the_profile_applies(start, user):
    args = start(user)
    assert (args.model_tag, args.tensor_parallel_size, args.async_scheduling) == ("m", 4, True)
    assert graphs(args) == (0, [1, 2], True)


def test_flags_win(start):
    args = start(
        """m --tensor-parallel 2 --no-async-scheduling --disable-prefix-caching -sc None -cc '{"mode":3}'"""
    )
    assert (args.tensor_parallel_size, args.async_scheduling, args.enable_prefix_caching) == (2, False, False)
    assert (args.speculative_config, graphs(args)[:2]) == (None, (3, None))


@pytest.mark.parametrize(
    ("user", "config"),
    [
        ("m -cc.mode=3 -cc.cudagraph_capture_sizes '[8]'", None),
        ("m -cc.mode 3 --compilation_config.cudagraph_capture_sizes+ 8", None),
        ("m", "compilation-config.mode: 3\ncompilation_config.cudagraph_capture_sizes: [8]"),
        ("m -cc.mode=3", "compilation-config.mode: 1\ncompilation-config.cudagraph_capture_sizes: [8]"),
        (
            "m -cc.mode=3",
            "compilation-config: {cudagraph_capture_sizes: [8], pass_config: {fuse_allreduce_rms: true}}",
        ),
    ],
)
def test_a_dotted_key_keeps_the_other_keys(start, user, config):
    assert graphs(start(user, config)) == (3, [8], True)


@pytest.mark.parametrize(
    ("config", "name", "value"),
    [
        ("enable-prefix-caching: false", "enable_prefix_caching", False),
        ("enable_prefix_caching: off", "enable_prefix_caching", False),
        ("no-enable-prefix-caching: true", "enable_prefix_caching", False),
        ("disable-prefix-caching: true", "enable_prefix_caching", False),
        ("enable-prefix-caching: null", "enable_prefix_caching", None),
        ("async-scheduling: false", "async_scheduling", False),
        ("disable-log-stats: false", "disable_log_stats", False),
        ("speculative-config:", "speculative_config", None),
        ("speculative-config: None", "speculative_config", None),
        (
            "speculative-config.num_speculative_tokens: 1",
            "speculative_config",
            DRAFT | {"num_speculative_tokens": 1},
        ),
        ("speculative-config.enforce_eager: false", "speculative_config", DRAFT | {"enforce_eager": False}),
        ("served-model-name: []", "served_model_name", None),
        ("served-model-name: [a, 5.2]", "served_model_name", ["a", "5.2"]),
        ("served-model-name: [5.10, 12:30]", "served_model_name", ["5.10", "12:30"]),
        ("revision: 0123456", "revision", "0123456"),
        ("api-key: 0700", "api_key", ["0700"]),
        ("max-model-len: 131_072", "max_model_len", 131072),
        ("max-model-len: -1", "max_model_len", -1),
        ("max-model-len: 128K", "max_model_len", 131072),
        ("chat-template: --a.b {{ x }}", "chat_template", "--a.b {{ x }}"),
        ("allowed-origins: [a, b]", "allowed_origins", ["a", "b"]),
        ("middleware: [a.b, c.d]", "middleware", ["a.b", "c.d"]),
    ],
)
def test_every_setting_in_a_config_file_takes_effect(start, config, name, value):
    assert getattr(start("m", config), name) == value


def test_a_list_of_objects_in_a_config_file_arrives_as_json(start):
    [module] = start("m", "lora-modules: [{name: a, path: /b}]").lora_modules
    assert (module.name, module.path) == ("a", "/b")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_file_wins_over_the_profile_and_loses_to_a_flag(start, encoding):
    config = "model: filed\r\ntensor_parallel_size: 2\r\nasync-scheduling: false\r\n".encode(encoding)
    args = start("", config)
    assert (args.model_tag, args.tensor_parallel_size, graphs(args)) == ("filed", 2, (0, [1, 2], True))
    args = start("m -tp 8 --async-scheduling --config=site.yaml")
    assert (args.model_tag, args.tensor_parallel_size, args.async_scheduling) == ("m", 8, True)


def test_a_secret_in_a_config_file_stays_out_of_the_process_list(start):
    assert start("m", "api-key: [first-key, second-key]\nseed: 1").api_key == ["first-key", "second-key"]
    words = arguments.words(arguments.resolve(PROFILE, ["m", "--config", "site.yaml"]))
    assert "-key" not in " ".join(words)
    assert Path(words[words.index("--config") + 1]).stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ("a: [", "is not YAML"),
        ("", "must map flags to values"),
        ("--seed: 1", "is not a flag's name"),
        ("seed: 1\nseed: 2", "sets one flag twice"),
        ("max-model-len: 1\nmax_model_len: 2", "sets one flag twice"),
        ("enable-prefix-caching: 'false'", "takes true or false"),
        ("reasoning-parser: no", "takes a value"),
        ("config: other.yaml", "another config file"),
    ],
)
def test_a_bad_config_file_is_named(start, config, message):
    with pytest.raises(UsageError, match=rf"site\.yaml.*{message}"):
        start("m", config)


def test_a_missing_config_file_is_named(start):
    with pytest.raises(UsageError, match=r"absent\.yaml.*is it mounted"):
        start("m --config absent.yaml")


def test_a_misspelt_switch_that_is_off_is_not_ignored(start, capsys):
    with pytest.raises(SystemExit):
        start("m", "enable-prefix-cashing: false")
    assert "enable-prefix-cashing" in capsys.readouterr().err


@pytest.mark.parametrize(
    "user",
    [
        "m -tp 2 -pp=3 --data_parallel_size 2",
        "--tokenizer /model --enforce-eager m -O1 -qfp8",
        "m --served-model-name a b --max-model 128K --no-enable-chunked-prefill",
        "m -sc.method=mtp -sc.a.b 80g -sc.c+ x,y -sc.c+ z",
        "m --speculative-config None",
    ],
)
def test_kiln_reads_a_command_line_as_vllm_does(vllm_serve, user):
    theirs, ours = vllm_serve(user.split()), flags.parse(user.split()).checked()
    assert ours.model == theirs.model_tag
    for name, value in ours.values.items():
        real = getattr(theirs, name.replace("-", "_"))
        assert real == (ours.number(name, 0) if isinstance(real, int) and isinstance(value, str) else value)


def test_the_table_of_flags_is_vllms():
    """After moving to another vLLM, put the flags that this names into flag_names.py."""
    actions = make_arg_parser(FlexibleArgumentParser())._option_string_actions
    kinds = {0: "SWITCHES", None: "VALUED", "?": "OPTIONAL", "+": "LISTS", "*": "LISTS"}
    wrong = {}
    for spelling, action in actions.items():
        name = action.dest.replace("_", "-")
        on = spelling not in getattr(action, "negative_option_strings", ())
        kind = kinds.get(action.nargs, "LISTS")
        one_way = kind == "SWITCHES" and not isinstance(action, BooleanOptionalAction)
        listed = name in getattr(flag_names, kind) and one_way == (name in flag_names.ONE_WAY)
        if name != "help" and not (listed and flag_names.name_of(spelling) == (name, on)):
            wrong[spelling] = "ONE_WAY" if one_way else kind
    assert wrong == {}
    assert {name for name in flag_names.NAMES if f"--{name}" not in actions} == set()
    assert flag_names.SHORT.keys() - actions.keys() == {"-O"}  # which vLLM rewrites before it parses
