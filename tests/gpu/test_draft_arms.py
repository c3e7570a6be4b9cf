"""The arms that change the draft, each against its own image with the switch off, on one rank and on four."""

from types import SimpleNamespace

import pytest

from kiln.formats import server_log
from kiln_vllm import facts
from kiln_vllm.selftest import answers, numbers
from tests.gpu.support import reported
from tests.gpu.support.gpu_server import errors, serve, small_glm

OFF = {"KILN_DRAFT_NVFP4": "0", "KILN_DRAFT_USED_ROWS": "0"}
HERE = {each["switch"]: each["name"] for each in facts.read().features if each["switch"] in OFF}
if not HERE:
    pytest.skip("this image has neither draft-nvfp4 nor draft-used-rows", allow_module_level=True)


@pytest.fixture(scope="module", params=[1, 4])
def observe(request, tmp_path_factory):
    ranks, folder = request.param, tmp_path_factory.mktemp("draft")

    def observe(name, env):
        with serve(small_glm(ranks), folder / f"{name}.log", ["--max-model-len=8192"], env, ranks) as server:
            # Eleven are padded to twelve. The others have a graph for prompts in `default`, and none.
            batches = [numbers.prompts(lengths, 0) for lengths in ([20] * 11, [30, 700], [2600])]
            samples = [sample for batch in batches for sample in numbers.sample(server, batch)]
            prompts = numbers.prompts([32] * 64, 1)
            server.post("/v1/completions", prompt=prompts, max_tokens=100, temperature=0, ignore_eos=True)
            accepted, drafted = (server.counter(f"spec_decode_num_{n}_tokens") for n in ("accepted", "draft"))
            return SimpleNamespace(samples=samples, acceptance=accepted / drafted, log=server.log())

    off = observe("off", OFF)
    return lambda switch: (off, observe(switch, OFF | {switch: "1"}))


@pytest.mark.parametrize("switch", HERE)
def test_the_target_is_unchanged_and_drafts_are_still_accepted(observe, switch, record_property):
    off, on = observe(switch)
    record_property("acceptance", (off.acceptance, on.acceptance))
    assert reported.active(on.log) - reported.active(off.log) == {HERE[switch]}
    assert server_log.faults(on.log) == []
    for phase in ("prefill", "decode"):
        assert numbers.rms(errors(on.samples, off.samples, phase)) < answers.BF16_ERROR
    assert on.acceptance > 0.7 * off.acceptance > 0
