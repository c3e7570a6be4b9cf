"""These tests import the real, patched vLLM. `nix flake check` runs them, and sets:

KILN_PROFILES  a JSON file of each arm's arguments and environment
KILN_TARGETS   a JSON file of each target's GPU, model and default profile
KILN_WHEEL     vLLM's wheel
KILN_SDIST     vLLM's unpacked sdist
KILN_STOCK     a folder that holds the unpatched vllm package
"""

import hypothesis
import pytest

from tests.vllm.support import pretend_gpu

pretend_gpu.install()

hypothesis.settings.register_profile(
    "fixed", derandomize=True, database=None, deadline=None, max_examples=150
)
# For a run that is meant to fail, where shrinking the example would only cost time.
hypothesis.settings.register_profile(
    "first-failure", hypothesis.settings.get_profile("fixed"), phases=[hypothesis.Phase.generate]
)


def pytest_configure(config):
    config.addinivalue_line("markers", "patch(name): must fail on stock vLLM, and pass with this patch")
    if not config.getoption("--hypothesis-profile"):
        hypothesis.settings.load_profile("fixed")


@pytest.fixture
def reports(monkeypatch):
    """reports(name) is what that feature has reported, each once, as (active, detail)."""
    from kiln_vllm.plugin import feature

    said = []
    monkeypatch.setattr(feature, "_publish", said.append)
    return lambda name: list(
        dict.fromkeys((each.active, each.detail) for each in said if each.feature == name)
    )


@pytest.fixture(scope="session")
def glm(tmp_path_factory):
    """GLM-5.2's folder with a made-up tokenizer and no weights."""
    from kiln_vllm.small_glm.tokenizer import build_tokenizer, save_tokenizer
    from tests.vllm.support.glm_in_vllm import write_config

    folder = write_config(tmp_path_factory.mktemp("glm"))
    save_tokenizer(build_tokenizer(38720), folder)
    return folder


@pytest.fixture(scope="session")
def server(glm):
    from tests.vllm.support.scripted_vllm import Server

    return Server(glm, '--override-generation-config={"thinking_token_budget": 16}')


@pytest.fixture(scope="session")
def tokenizer(glm):
    from vllm.tokenizers import get_tokenizer

    return get_tokenizer(str(glm))


@pytest.fixture(scope="session")
def reader(tokenizer):
    from tests.vllm.tool_calls.glm_tool_calls import Reader

    return Reader(tokenizer)
