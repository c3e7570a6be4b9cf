"""The gates' reading of vLLM's `non-default args` line, on the line that vLLM's own parser gives."""

import pytest
from vllm.entrypoints.common.startup import get_non_default_args

from kiln.formats import flags, logged_flags, server_log
from kiln.formats.launch import Launch
from kiln.gate.run.launchers.base import PROFILER, TRACES
from kiln.gate.run.shown import Shown, unseen
from kiln.gate.side import Side
from tests.vllm.support.glm_in_vllm import PROFILES, parse_args


def logged(profile, site):
    words = flags.effective(profile, site).words()
    return f"non-default args: {get_non_default_args(parse_args('/model', words))}"


@pytest.mark.parametrize("arm", PROFILES)
def test_every_profile_is_seen_to_arrive(arm):
    profile = PROFILES[arm]["args"]
    checks = server_log.check(logged(profile, [PROFILER]), server_log.Asked(profile))
    [check] = [check for check in checks if check.name == "profile"]
    assert check.ok, check.detail


@pytest.mark.parametrize(
    "site",
    [
        ("-dp", "2"),
        ("-tp", "1"),
        ("-cc.mode=3",),
        ("-sc", '{"method": "mtp", "num_speculative_tokens": 1}'),
        ("--speculative-config", "None"),
        ("--no-enable-prefix-caching",),
        ("--max-model-len", "8k"),
    ],
    ids=" ".join,
)
def test_a_sites_flag_is_seen_if_it_arrives_and_missed_if_it_does_not(site):
    profile = PROFILES["control"]["args"]
    side = Side("candidate", "repo@sha256:0", {"serve": {"args": profile}}, Launch(args=site))
    for given, missed in ((site, False), ((), True)):
        seen = Shown("", "", logged_flags.read(logged(profile, given)))
        assert any(each.needed for each in unseen(side, side, seen)) == missed


def test_vllm_takes_the_flag_that_records_kernel_time():
    config = parse_args("/model", [PROFILER]).profiler_config
    assert (config.profiler, config.torch_profiler_dir) == ("torch", TRACES)
