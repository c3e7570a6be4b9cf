"""Two more runs of pytest: our patch tests on stock vLLM, and upstream's tests on ours."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest
import vllm

from kiln.build import feature_list
from tests.vllm.support import pretend_gpu

HERE = Path(__file__).parent


class Run:
    def __init__(self, scratch, packages, folder, arguments):
        self.results, self.log = scratch / "results.xml", scratch / "log"
        env = {name: value for name, value in os.environ.items() if name not in pretend_gpu.ENVIRONMENT}
        env |= {"HF_HUB_OFFLINE": "1", "PYTHONPATH": str(packages)}
        command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "--disable-warnings"]
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                [*command, f"--junit-xml={self.results}", f"--basetemp={scratch / 'tmp'}", *arguments],
                cwd=folder,
                env=env,
                stdout=log,
                stderr=subprocess.STDOUT,
            )

    def outcomes(self):
        """Each test's "passed", "failure", "error" or "skipped"."""
        assert self.process.wait(timeout=1800) in (0, 1), self.log.read_text()
        cases = ElementTree.parse(self.results).iter("testcase")
        return {
            f"{case.get('classname')}::{case.get('name')}": case[0].tag if len(case) else "passed"
            for case in cases
        }


def on_stock(scratch):
    files = [
        path for path in sorted(HERE.rglob("test_*.py")) if re.search(r"mark\.patch\(", path.read_text())
    ]
    arguments = ["-m", "patch", "--tb=no", "--hypothesis-profile=first-failure", *files]
    return Run(scratch, os.environ["KILN_STOCK"], HERE.parents[1], arguments)


def upstreams(scratch):
    # A copy, so that the sdist's own vllm folder is not imported. Its top conftest.py needs a GPU test
    # machine's packages, and none of these tests needs it.
    copy = scratch / "tests"
    shutil.copytree(Path(os.environ["KILN_SDIST"], "tests"), copy, copy_function=shutil.copyfile)
    for folder, _, _ in os.walk(copy):
        Path(folder).chmod(0o755)
    (copy / "conftest.py").unlink()
    lines = (HERE / "upstream_tests.txt").read_text().splitlines()
    arguments = ["--tb=short", "--rootdir=.", *(line for line in lines if line and not line.startswith("#"))]
    return Run(scratch, Path(vllm.__file__).parents[1], scratch, arguments)


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """Both at once, since each spends most of its time importing vLLM on one core."""
    started = {start: start(tmp_path_factory.mktemp(start.__name__)) for start in (on_stock, upstreams)}
    yield started
    for run in started.values():
        run.process.kill()
        run.process.wait()


def test_every_patch_has_a_test():
    marked = {
        name
        for path in HERE.rglob("*.py")
        for name in re.findall(r'mark\.patch\("([\w-]+)"', path.read_text())
    }
    assert marked == {
        patch for each in feature_list.manifests().values() for patch in each.get("patches", [])
    }


def test_every_patch_test_fails_on_stock_vllm(runs):
    """One that passes there either tests nothing, or shows that its patch can be dropped."""
    outcomes = runs[on_stock].outcomes()
    assert outcomes
    assert {name: outcome for name, outcome in outcomes.items() if outcome != "failure"} == {}


def test_upstreams_own_tests_pass_on_the_patched_vllm(runs):
    outcomes = set(runs[upstreams].outcomes().values())
    assert outcomes - {"skipped"} == {"passed"}, runs[upstreams].log.read_text()[-20000:]
