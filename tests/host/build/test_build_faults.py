"""Each way that a build fails gives a clear message, and the next run carries on."""

import os
import signal
import subprocess
import uuid

import pytest

from kiln.build import flake as flakes
from kiln.build import rebuild
from kiln.build.pins import lockfile
from kiln.errors import KilnError
from tests.host.build.checkout import Checkout

PATCH = "patches/allreduce-fusion-ceiling.patch"


@pytest.fixture(scope="module", autouse=True)
def nothing_left_to_fetch(flake, image):
    flake.set_up()
    image()


@pytest.fixture
def checkout(flake, tmp_path):
    return Checkout(flake, tmp_path / "checkout")


def refused(done, *causes, status=1):
    assert (done.returncode, done.stdout) == (status, ""), done.stderr
    assert "Traceback" not in done.stderr
    for cause in causes:
        assert cause in done.stderr


def spoil(checkout, lock, name):
    (pin,) = [pin for pin in lockfile.read(checkout.root / f"nix/locks/{lock}.json") if pin.name == name]
    checkout.edit(f"nix/locks/{lock}.json", pin.sha256, "1" * 64)
    return pin


def carries_on(checkout):
    checkout.git("checkout", "--", ".")
    done = checkout.kiln("build")
    assert done.stdout.startswith("sha256:"), done.stderr
    assert "downloading" not in done.stderr


def test_an_unknown_arm(checkout):
    refused(checkout.kiln("build", "contorl"), "no arm 'contorl'", "Did you mean control?", status=2)


@pytest.mark.parametrize(("lock", "name"), [("wheels", "six"), ("system", "which")])
def test_a_wrong_hash_and_an_unreachable_index(checkout, no_index, lock, name):
    pin = spoil(checkout, lock, name)
    refused(checkout.kiln("build"), f"{pin.file} has the wrong hash", pin.sha256)
    refused(
        checkout.kiln("build", env={**os.environ, **no_index}), pin.file, "127.0.0.1", "check the network"
    )
    carries_on(checkout)


def test_a_full_disk(checkout, tmp_path):
    small = tmp_path / "small"
    small.mkdir()
    script = 'mount -t tmpfs -o size=20m none "$0" && NIX_CONFIG="store = $0" exec "$@"'
    refused(checkout.kiln("build", under=["unshare", "-Urm", "sh", "-c", script, small]), "the disk is full")
    carries_on(checkout)


def test_a_patch_that_does_not_apply(checkout):
    checkout.edit(PATCH, "\n- ", "\n-# ")
    refused(checkout.kiln("build"), "allreduce-fusion-ceiling.patch")


def test_a_list_of_kernels_that_was_made_with_another_vllm(checkout):
    checkout.edit("targets/glm-5.2-4xh200.kernels.json", '"vllm": "', '"vllm": "0.')
    refused(checkout.kiln("build"), "was made with another vllm; `./kiln upgrade --kernels`")


def test_ctrl_c(checkout):
    checkout.edit(PATCH, "Why:", f"Why: {uuid.uuid4()}")
    command = [checkout.root / "kiln", "build"]
    with subprocess.Popen(
        command, cwd=checkout.root, stderr=subprocess.PIPE, text=True, start_new_session=True
    ) as process:
        assert any("building layer-patches" in line for line in process.stderr)
        os.killpg(process.pid, signal.SIGINT)
        rest = process.stderr.read()
    assert process.returncode == 1
    assert "interrupted; run the command again" in rest
    assert "Traceback" not in rest
    assert checkout.build().startswith("sha256:")


def test_a_step_that_is_not_reproducible_is_named(checkout):
    builder = (
        "import os\ndef build(spec, out):\n    out.mkdir()\n    (out / 'noise').write_bytes(os.urandom(8))\n"
    )
    (checkout.root / "src/kiln/build/builders/noise.py").write_text(builder)
    source = flakes.Flake(checkout.root)
    step = source.derivation(
        "default", 'run { name = "noisy"; program = "kiln.build.builders.noise"; spec = { }; }'
    )
    source.realise([step])
    with pytest.raises(KilnError, match="noisy is not reproducible: noise differs"):
        rebuild.again(step)
