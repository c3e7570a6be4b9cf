import functools
import json
import shlex
import shutil
import sys
import tarfile

import pytest
import zstandard

from kiln.build import places
from kiln.build.setup import tools
from tests.host.gate.gate_site import HERE, Site
from tests.host.support import small_chat_model
from tests.host.support.registry import Registry
from tests.support import oci

__all__ = ["chat_model", "gate_registry", "rust_bench", "site", "vllm_site"]


@pytest.fixture(scope="module")
def chat_model():
    return small_chat_model.prepare(places.cache() / "test-models" / small_chat_model.REVISION)


@pytest.fixture(scope="module")
def rust_bench(image, tmp_path_factory):
    """The image's vllm-rs, which `vllm bench serve` runs under VLLM_USE_RUST_BENCH=1. It starts at once."""
    return _unpacked_bench(image(), tmp_path_factory.getbasetemp())


@functools.cache  # each module that imports the fixture has one of its own
def _unpacked_bench(layout, folder):
    program = folder / "vllm-rs/vllm-rs"
    program.parent.mkdir(exist_ok=True)
    blob = oci.blob(layout, oci.layer(layout, "vllm"))
    with zstandard.open(blob) as stream, tarfile.open(fileobj=stream, mode="r|") as archive:
        member = next(member for member in archive if member.name.endswith("vllm/vllm-rs"))
        with program.open("wb") as file:
            shutil.copyfileobj(archive.extractfile(member), file)
    program.chmod(0o755)
    # It would check text prompts against /tokenize, which llama.cpp spells differently.
    return [program, "bench", "serve", "--prompt-token-ids"]


@pytest.fixture(scope="module")
def gate_registry(tmp_path_factory):
    with Registry(tmp_path_factory.mktemp("registry")) as registry:
        yield registry


@pytest.fixture
def site(tmp_path, gate_registry, chat_model, rust_bench):
    site = Site(
        tmp_path / "the site's $folder", gate_registry, tools.find("llama-server"), chat_model, rust_bench
    )
    yield site
    site.script("stop")


@pytest.fixture
def vllm_site(tmp_path, gate_registry):
    """A site whose servers replay a real vLLM's log, metrics and timings."""
    program, command = tmp_path / "vllm", [sys.executable, "-IS", str(HERE / "replayed_vllm.py")]
    program.write_text(f'#!/bin/sh\nexec {shlex.join(command)} "$@"\n')
    program.chmod(0o755)
    captured = HERE.parents[2] / "samples/vllm-0.35.0"
    bench = [*command[:2], HERE / "replayed_bench.py", f"--captured={captured / 'full.json'}"]
    site = Site(tmp_path / "site", gate_registry, program, tmp_path, bench)
    profile = json.loads((captured / "default.record.json").read_text())["serve"]
    small = ["--tensor-parallel-size=1", "--max-model-len=8192", "--max-num-seqs=16"]
    site.recorded = {"serve": {"args": [*profile["args"], *small], "env": {}}}
    site.plan["server"]["vllm"] = True
    site.plan["startup"] = {}
    site.plan["fixed-work"] = {"steps": [], "requests_per_stream": 1, "first_token_requests": 0}
    yield site
    site.script("stop")
