"""Nothing is lost or half-written: not by kill -9, a full disk, or many writers at once."""

import itertools
import json
import os
import resource
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path

import pytest

from tests.host.release.relay import relay
from tests.host.release.site import opened
from tests.support import oci
from tests.support.commands import attempt, kiln, refused, report

ROOT = Path(__file__).parents[3]


@pytest.fixture
def site(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", f"{ROOT / 'src'}:{ROOT}")
    with opened(tmp_path, monkeypatch) as site:
        yield site


def start(*words, module="kiln", **options):
    command = [sys.executable, "-m", module, *map(str, words)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen(command, text=True, start_new_session=True, **pipes, **options)


def finish(process):
    error = process.communicate(timeout=120)[1]
    assert "Traceback" not in error
    return process.returncode, error


def test_a_pin_killed_at_any_step_is_all_there_or_not_at_all(site):
    a, b = site.push("a"), site.push("b")
    kiln("pin", "prod", a)
    before, outcomes = site.ledger.read_bytes(), set()
    for step in itertools.count(1):
        site.ledger.write_bytes(before)
        status, _ = finish(start(step, "pin", "prod", b, module="tests.host.release.dying"))
        if status == 0:
            break
        assert status == -signal.SIGKILL
        assert site.ledger.read_bytes().startswith(before)
        outcomes.add(tuple(entry["image"] for entry in report("history", "prod")))
    assert outcomes == {(a,), (a, b)}
    assert not list(site.folder.glob(".*"))


@pytest.mark.parametrize("command", ["push", "import"])
def test_a_transfer_killed_at_any_write_never_shows_half_a_release_and_can_be_repeated(site, command):
    source = site.layout("a")
    digest, whole = oci.digest(source), report("verify", source)
    if command == "import":
        source = Path(report("export", source, site.folder / "a.tar")["file"])
    lock, outcomes = threading.Lock(), []

    def kill_when_due(method, path):
        """The client dies, and then the request that it had sent takes effect."""
        with lock:
            if f"/try{step}/" in path:
                request = f"{method} {path.split('/')[3]}"
                if (written.count("PUT manifests"), request) == moment:
                    with suppress(ProcessLookupError):
                        os.killpg(process.pid, signal.SIGKILL)
                written.append(request)

    # The attachments and then the image each go up as blobs' bytes, blobs' names, and a manifest.
    moments = itertools.product((0, 1), ("PATCH blobs", "PUT blobs", "PUT manifests"))
    with relay(site.registry, kill_when_due) as host:
        for step, moment in enumerate(moments):
            with lock:
                written, process = [], start(command, source, f"{host}/try{step}")
            assert finish(process)[0] == -signal.SIGKILL, moment
            repository = f"{site.registry.host}/try{step}"
            seen = attempt("verify", f"{repository}@{digest}", "--json")
            assert f"manifest {digest} is missing" in seen.err or json.loads(seen.out) == whole
            outcomes.append(seen.status)
            assert report("verify", kiln(command, source, repository).last_line) == whole
    assert outcomes[:5] == [1] * 5
    assert not list((site.folder / "tmp").iterdir())


def test_twenty_writers_at_once_all_land(site):
    image = site.push("a")
    pins = [start("pin", "prod", image, "--model-revision", f"r{number}") for number in range(20)]
    assert [finish(process)[0] for process in pins] == [0] * 20
    pinned = [entry["revision"] for entry in report("history", "prod")]
    assert sorted(pinned) == sorted(f"r{number}" for number in range(20))


def test_twenty_pushes_and_imports_at_once_leave_whole_releases(site):
    layouts = [site.layout(arm) for arm in "abcd"]
    bundles = [report("export", layout, f"{layout}.tar")["file"] for layout in layouts]
    jobs = [("push", layout) for layout in layouts] + [("import", bundle) for bundle in bundles]
    running = [start(*job, site.repository) for job in itertools.islice(itertools.cycle(jobs), 20)]
    assert [error for status, error in map(finish, running) if status] == []
    for layout in layouts:
        assert report("verify", f"{site.repository}@{oci.digest(layout)}") == report("verify", layout)


def test_a_write_that_runs_out_of_room_changes_nothing(site):
    def with_room(size, *words):
        return finish(
            start(*words, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (size, size)))
        )

    a, b = site.push("a"), site.push("b")
    kiln("pin", "prod", a)
    bundle = Path(report("export", a, site.folder / "a.tar")["file"])
    before = site.ledger.read_bytes(), bundle.read_bytes()
    for size, words, named in (
        (len(before[0]) + 100, ["pin", "prod", b], f"{site.ledger}: File too large; it is unchanged"),
        (100_000, ["export", b, bundle], f"{bundle}: File too large; it is unchanged"),
        (100_000, ["import", bundle, f"{site.registry.host}/site"], "set TMPDIR"),
    ):
        status, error = with_room(size, *words)
        assert status == 1
        assert named in error
    assert (site.ledger.read_bytes(), bundle.read_bytes()) == before
    assert "is missing" in refused("inspect", a.replace("/glm@", "/site@"))
    assert not [*site.folder.glob(".*"), *(site.folder / "tmp").iterdir()]


def test_a_pin_on_a_file_system_with_no_space_left_changes_nothing(site):
    private = ["unshare", "--map-root-user", "--mount"]
    if subprocess.run([*private, "true"], capture_output=True, check=False).returncode:
        pytest.skip("this host allows no private mounts")
    kiln("pin", "prod", site.push("a"))
    script = """
        mkdir disk && mount -t tmpfs -o size=16k tmpfs disk && cp releases.jsonl disk || exit 9
        cat /dev/zero > disk/filler 2> /dev/null
        "$0" -m kiln pin prod "$1" --ledger disk/releases.jsonl
        echo "status $?" && cmp releases.jsonl disk/releases.jsonl && ls -A disk
    """
    command = [*private, "sh", "-c", script, sys.executable, site.push("b")]
    done = subprocess.run(command, cwd=site.folder, capture_output=True, text=True, check=False)
    assert done.stdout == "status 1\nfiller\nreleases.jsonl\n", done.stderr
    assert "releases.jsonl: No space left on device; it is unchanged" in done.stderr


def test_a_push_to_a_registry_that_runs_out_of_room_can_be_repeated(site):
    site.registry.restart(largest_file=100_000)
    assert "cannot push" in refused("push", site.layout("a"), site.repository)
    assert "is missing" in refused("pin", "prod", f"{site.repository}@{oci.digest(site.layout('a'))}")
    site.registry.restart()
    assert report("verify", site.push("a"))["ok"]
