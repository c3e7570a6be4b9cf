"""Make a release's sample for tests/host/test_compatibility.py. It is made once, and never edited.

PYTHONPATH=src:. python3 -m tests.host.support.capture_release tests/samples/release-N
"""

import json
import os
import sys
import tarfile
import tempfile
from pathlib import Path

import pytest

from kiln.build import flake
from tests.host.release.site import crane, opened
from tests.host.support import offered
from tests.support import oci

STORING = """
push a {host}/glm --sign ours.key
push b {host}/glm --sign ours.key
pin old {host}/glm:by-hand --by ops
policy prod --signer ours.pub --gates startup --by ops
pin prod {host}/glm@{a} --model zai-org/GLM-5.2 --model-revision r1 '--serve-args=--seed 1' --env A=b --by ops
pin prod {host}/glm@{b} --model-revision r2 -m newer --by ops
export prod~1 a.tar
export prod b.tar --base prod~1
"""
# Today's kiln must answer these as the release did.
SESSION = """
status --json
--ledger releases.jsonl status prod --json
status absent --json
history prod --json
policy prod --json
inspect prod --json
inspect old --json
inspect a.tar --json
verify prod --json
verify old --json
verify a.tar --key ours.pub --json
verify b.tar --json
verify old --key ours.pub
diff prod~1 prod --json
render prod --format docker --gpus 2 --port 9000 --bind 0.0.0.0 --model-volume /srv/glm --cache-volume kept
render prod --format podman
render prod --format compose
render old --format kubernetes
export prod again.tar --json
import b.tar {host}/site --json
import a.tar {host}/site --key ours.pub --json
import b.tar {host}/site:latest --key ours.pub --json
push prod {host}/copy --json
verify {host}/site@{b} --key ours.pub --json
rollback prod -m 'tool calls hang' --by on-call --json
rollback prod --by on-call --json
pin prod {host}/glm:by-hand --by ops --json
pin prod {host}/site@{b} --env LMCACHE_CACHE_KEY=x --by ops --json
pin prod {host}/glm@{b} --env HF_TOKEN=x --by ops --json
promote prod {host}/glm@{a} --by ops --json
gate --recompute {samples}/evidence-1 --json
gate --print-plan
"""
# These report on the checkout, so only the form of their answers stays.
BUILDING = """
arms --json
patch status --json
build --out-link result --json
"""
STORED = ("registry/storage", "releases.jsonl", "ours.pub", "a.tar", "b.tar")


def capture(out, samples):
    out.mkdir()
    patch = pytest.MonkeyPatch()
    with tempfile.TemporaryDirectory() as scratch, opened(Path(scratch), patch) as site:
        os.chdir(scratch)
        site.key("ours")
        digests = {arm: oci.digest(site.layout(arm)) for arm in "ab"}
        crane("push", oci.make_foreign_layout(site.folder / "by-hand"), f"{site.repository}:by-hand")
        names = {"host": site.registry.host, "samples": str(samples), **digests}
        for line in STORING.strip().splitlines():
            assert offered.run(line, names)["status"] == 0, line
        with tarfile.open(out / "site.tar.xz", "w:xz") as archive:
            for name in STORED:
                archive.add(name)
        session = [offered.run(line, names) for line in SESSION.strip().splitlines()]
        patch.undo()
        os.chdir(out)
        building = [offered.run(line, {}) for line in BUILDING.strip().splitlines()]
        Path("result").unlink()
    with flake.opened() as source:
        outputs = offered.flake_outputs(source)
    parts = {"commands": offered.commands(), "flake": outputs}
    parts |= {"site": {"host": site.registry.host, **digests}, "session": session, "building": building}
    for name, part in parts.items():
        rows = (
            [json.dumps(row) for row in part]
            if isinstance(part, list)
            else [f"{json.dumps(key)}: {json.dumps(row)}" for key, row in part.items()]
        )
        start, end = "[]" if isinstance(part, list) else "{}"
        (out / f"{name}.json").write_text(f"{start}\n" + ",\n".join(rows) + f"\n{end}\n")


if __name__ == "__main__":
    capture(Path(sys.argv[1]).absolute(), Path(sys.argv[1]).absolute().parent)
