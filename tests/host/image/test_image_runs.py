"""The real image under podman, with no network and a read-only root."""

import json
import subprocess

import pytest

from kiln.build.setup import tools

IMPORTS = """
import json, platform, flashinfer, torch, vllm
from vllm.config.compilation import FI_ALLREDUCE_FUSION_MAX_SIZE_MB as ceilings
# What GLM resolves to on a GPU. With none, vLLM's registry would give its generic model instead.
from vllm.models.deepseek_v32.nvidia.model import DeepseekV32ForCausalLM as model
versions = dict(vllm=vllm.__version__, torch=torch.__version__.partition("+")[0], cuda=torch.version.cuda,
                flashinfer=flashinfer.__version__, python=platform.python_version())
print(json.dumps(dict(versions=versions, ceilings=ceilings, model=model.__module__)))
"""

CHANGED_FILES = """
import base64, hashlib, importlib.metadata, json
def digest(file):
    return base64.urlsafe_b64encode(hashlib.sha256(file.read_binary()).digest()).decode().rstrip("=")
files = [file for name in ("vllm", "transformers", "ninja") for file in importlib.metadata.files(name)]
print(json.dumps([str(file) for file in files if file.hash and digest(file) != file.hash.value]))
"""


def last_json(done):
    return json.loads(done.stdout.splitlines()[-1])


def record(layout):
    return json.loads((layout / "record.json").read_bytes())


@pytest.fixture(scope="module")
def imported(run_in_image):
    return {arm: last_json(run_in_image(arm, "python3", "-c", IMPORTS)) for arm in ("default", "stock")}


@pytest.mark.parametrize("arm", ["default", "stock"])
def test_the_glm_model_imports_with_the_recorded_versions(imported, image, arm):
    assert imported[arm]["model"] == "vllm.models.deepseek_v32.nvidia.model"
    assert imported[arm]["versions"].items() <= record(image(arm))["versions"].items()


def test_only_the_sm90_tp4_fusion_ceiling_is_raised(imported):
    stock, default = imported["stock"]["ceilings"], imported["default"]["ceilings"]
    assert (stock["90"]["4"], default["90"]["4"]) == (2, 14)
    assert default == {**stock, "90": {**stock["90"], "4": 14}}


def test_the_tools_on_the_path_are_the_recorded_ones(run_in_image, image):
    script = "set -e; id -u; cc -dumpfullversion; nvcc --version; cuobjdump --version; command -v vllm"
    output = run_in_image("default", "sh", "-c", script).stdout
    versions = record(image())["versions"]
    assert output.splitlines()[:2] == ["1000", versions["gcc"]]
    assert f"V{versions['nvcc']}" in output


def test_the_system_has_ca_roots_a_loader_cache_and_bytecode(run_in_image):
    roots = run_in_image(
        "default", "python3", "-c", "import ssl; print(len(ssl.create_default_context().get_ca_certs()))"
    )
    assert int(roots.stdout) > 100
    assert "libstdc++.so.6 " in run_in_image("default", "ldconfig", "-p").stdout
    log = run_in_image("default", "python3", "-v", "-c", "import json, numpy").stderr
    loaded = [line for line in log.splitlines() if line.startswith("# code object from")]
    assert len(loaded) > 50
    assert [line for line in loaded if not line.endswith(".pyc'")] == []


def test_only_patched_files_differ_from_their_wheel(run_in_image, flake, image):
    names = [patch["name"] for patch in record(image("stock"))["patches"]]
    patch = "".join((flake.root / "patches" / name).read_text() for name in names)
    patched = {line.removeprefix("--- a/") for line in patch.splitlines() if line.startswith("--- a/")}
    assert set(last_json(run_in_image("stock", "python3", "-c", CHANGED_FILES))) == patched


def test_skopeo_reads_the_layout_as_it_is(image):
    output = subprocess.run(
        [tools.find("skopeo"), "inspect", f"oci:{image()}"], capture_output=True, check=True
    )
    assert json.loads(output.stdout)["Digest"] == record(image())["digest"]
