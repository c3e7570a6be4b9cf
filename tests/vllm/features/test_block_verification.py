"""vLLM's drafting and verifying kernels, in Triton's interpreter, keep the target's distribution.

KILN_SAMPLE_TOKENS lengthens each trial. tests/gpu/test_block_verification.py has the real vocabulary.
"""

import os
from types import SimpleNamespace

import pytest
from vllm.v1.worker.gpu.spec_decode.speculator import DraftModelSpeculator

from tests.support.speculation import CHANCE, DRAFTS, Decoder, prepare_the_interpreter, resample_wrongly
from tests.vllm.support.glm_in_vllm import engine_config

REQUESTS = 4
LENGTH = int(os.environ.get("KILN_SAMPLE_TOKENS", "160")) // REQUESTS // 2 * 2


@pytest.fixture(scope="module")
def specs(glm):
    return {arm: engine_config(glm, arm=arm).speculative_config for arm in ("control", "block-verification")}


@pytest.fixture(autouse=True)
def interpreter(monkeypatch):
    prepare_the_interpreter(monkeypatch)


def test_the_arm_samples_its_drafts_and_verifies_them_as_a_block(specs):
    decoder = Decoder(specs["block-verification"], DRAFTS["close"], 1)
    assert decoder.cache is not None and decoder.verifier.use_block_verification


def test_vllm_would_refuse_the_arm_with_controls_local_argmax(specs):
    def check(local):
        speculator = SimpleNamespace(use_local_argmax_reduction=local, speculative_config=spec)
        DraftModelSpeculator._validate_local_argmax_reduction(speculator)

    spec = specs["block-verification"]
    check(spec.use_local_argmax_reduction)
    with pytest.raises(ValueError, match="not compatible"):
        check(specs["control"].use_local_argmax_reduction)


@pytest.mark.parametrize(
    ("arm", "draft"),
    [("block-verification", "poor"), ("control", "close"), ("control", "always cut by top-p")],
)
def test_replies_have_the_targets_distribution_whatever_the_draft(specs, arm, draft):
    replies = Decoder(specs[arm], DRAFTS[draft], REQUESTS).replies(LENGTH)
    print(f"chance {replies.chance():.3g}, {replies.tokens_a_step:.2f} tokens a step")
    assert replies.chance() > CHANCE
    assert (replies.tokens_a_step > 1) == (draft != "always cut by top-p")


def test_a_verifier_that_resamples_wrongly_fails(specs, monkeypatch):
    resample_wrongly(monkeypatch)
    replies = Decoder(specs["block-verification"], DRAFTS["poor"], REQUESTS).replies(LENGTH)
    print(f"chance {replies.chance():.3g}")
    assert 0 < replies.chance() < CHANCE
