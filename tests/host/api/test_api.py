"""The API of the real image on the hollow GPU. The tests of in_image/ run where there is only loopback."""

import os
from pathlib import Path

from kiln.build.setup import nix
from tests.host.image.scripts import CONFINED, SITE_PACKAGES

TESTS = Path(__file__).with_name("in_image")
# In this order, since the last test ends the server.
FILES = [f"check_{name}.py" for name in ("limits", "histories", "clients", "generated", "service")]
TOOLS = """with (builtins.getFlake "{}").lib.arm "default";
    layer.unpack "check-tools" [ (layer.fromWheels {{ name = "check-tools"; wheels = pins.sets.check; }}) ]"""


def test_the_api(flake, run_in_image, tmp_path):
    assert sorted(FILES) == sorted(path.name for path in TESTS.glob("check_*.py"))
    nix.run("nix", "build", "--impure", "--out-link", tmp_path / "tools", "--expr", TOOLS.format(flake.url))
    tools = f"{(tmp_path / 'tools').resolve()}{SITE_PACKAGES}"
    options = [*CONFINED, "--shm-size=2g", f"--volume={TESTS}:/api:ro", f"--volume={tools}:/tools:ro"]
    options += ["--env=PYTHONPATH=/api:/tools", "--env=KILN_STRICT_KERNELS=1", "--workdir=/api"]
    options += ["--env=KILN_API_SEEDS"] * ("KILN_API_SEEDS" in os.environ)
    pytest = ["python3", "-m", "pytest", "-q", "-rsP", "--tb=short", "-p", "no:cacheprovider", *FILES]
    done = run_in_image(
        "default", arguments=pytest, options=options, cache_size="1m", check=False, timeout=None
    )
    print(done.stdout)
    assert done.returncode == 0, done.stderr
