"""What kiln-selftest and the model check find in the real image with no GPU. tests/gpu has the rest."""

import json

import pytest

from tests.host.image.scripts import CONFINED, SITE_PACKAGES


@pytest.fixture
def run(run_in_image):
    return lambda *arguments, mounts=(): run_in_image(
        "default", arguments=arguments, options=[*CONFINED, *mounts], check=False
    )


def test_one_changed_byte_of_a_kernel_library_fails_the_selftest(run, built, tmp_path):
    library = bytearray(built("default", "gpu.kernels.moe").read_bytes())
    library[len(library) // 2] ^= 1
    (tmp_path / "moe.so").write_bytes(library)
    place = f"{SITE_PACKAGES}/kiln_kernels/_moe.so"

    done = run("kiln-selftest", "--json", mounts=[f"--volume={tmp_path / 'moe.so'}:{place}:ro"])

    found = json.loads(done.stdout)["checks"]["libraries"]
    assert (done.returncode, found["status"]) == (1, "fail")
    assert found["detail"] == f"{place} is not the file that was built"


def test_with_no_gpu_the_verdict_names_the_driver(run):
    done = run("kiln-selftest")
    statuses = dict(line.split()[1::-1] for line in done.stdout.splitlines() if not line.startswith(" "))
    assert (statuses["libraries"], statuses["driver"]) == ("ok", "fail")
    assert done.returncode == 1
    assert done.stdout.splitlines()[-1].startswith("FAILED in ")


@pytest.mark.parametrize("option", ["--shape=int4", "-tp=3", "--timeout=0", "/model"])
def test_bad_usage_is_refused(run, option):
    done = run("kiln-selftest", option)
    assert done.returncode == 2
    assert "kiln-selftest: error:" in done.stderr


def test_a_model_that_it_cannot_check_is_refused_before_any_gpu_is_needed(run, tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')
    (tmp_path / "model.bin").touch()
    tmp_path.chmod(0o755)
    done = run("kiln-selftest", "--model=/model", mounts=[f"--volume={tmp_path}:/model:ro"])
    assert done.returncode == 2
    assert "/model is not a glm_moe_dsa model" in done.stderr


def test_a_shard_that_the_servers_user_cannot_read_stops_the_start(run, tmp_path):
    (tmp_path / "config.json").write_text("{}")
    (tmp_path / "model.safetensors").touch(0o600)
    tmp_path.chmod(0o755)
    done = run("/model", mounts=[f"--volume={tmp_path}:/model:ro"])
    assert done.returncode == 1
    assert "user 54321 cannot read /model/model.safetensors: Permission denied" in done.stderr
    assert "Traceback" not in done.stderr
