"""Scans, verdicts and the policy, with the real Grype, cosign and registry, on small images."""

import base64
import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from kiln.build.builders import sbom
from kiln.build.builders.inventory import cpe
from kiln.build.builders.inventory.package import Package
from kiln.release import programs
from kiln.release.oci import amending, refs
from tests.host.release.site import opened
from tests.support import advisories, oci
from tests.support.advisories import Advisory
from tests.support.commands import attempt, kiln, refused, report

ADVISORIES = [
    Advisory("CVE-2099-1", "high", "gnu:glibc", "2.40"),
    Advisory("CVE-2099-2", "critical", "libpng:libpng", "1.6.59"),
    Advisory("GHSA-aaaa-aaaa-aaaa", "medium", "python/pillow", "13.0.0", ("CVE-2099-3",)),
    Advisory("GHSA-bbbb-bbbb-bbbb", "low", "python/vllm", "0.40.0"),
    Advisory("GHSA-cccc-cccc-cccc", "high", "go-module/github.com/caddyserver/caddy/v2", "99.0.0"),
    Advisory("GHSA-dddd-dddd-dddd", "high", "go-module/golang.org/x/net", "99.0.0"),
    Advisory("GHSA-eeee-eeee-eeee", "high", "go-module/golang.org/x/net", "0.1.0"),
    Advisory("CVE-2099-4", "high", "golang:go", "99.0.0"),
]
# The candidate mends Pillow's own advisory, and brings an older libpng.
RELEASES = {"old": ("12.0.0", "1.6.59"), "new": ("13.0.0", "1.6.58"), "next": ("13.0.1", "1.6.58")}
EXCUSE = (
    "--status",
    "not_affected",
    "--justification",
    "vulnerable_code_not_in_execute_path",
    "-m",
    "Text only",
)


def make_release(folder, name):
    pillow_version, libpng = RELEASES[name]
    pillow = Package("pypi", "pillow", pillow_version, "MIT-CMU", "Pillow")
    inside = {"inside": [pillow.purl]}
    packages = [
        Package(
            "conda", "sysroot_linux-64", "2.34", "", "conda-forge", cpes=cpe.names("sysroot_linux-64", "2.34")
        ),
        Package("pypi", "vllm", f"0.36.0+{name}", "Apache-2.0", "vLLM"),
        pillow,
        Package(
            "generic", "libpng", libpng, "", "Pillow", cpes=[cpe.name("libpng:libpng", libpng)], **inside
        ),
        Package("generic", "dav1d", "unknown", "", "Pillow", **inside),
    ]
    layout = oci.make_layout(folder / name, name)
    document = sbom.document(oci.record(layout), [], packages, "1970-01-01T00:00:01Z", [])
    (layout / "sbom.spdx.json").write_text(json.dumps(document))


@pytest.fixture(scope="module", autouse=True)
def grype():
    """Installed before a test replaces the CA roots."""
    programs.find("grype")


@pytest.fixture
def site(tmp_path, monkeypatch):
    with opened(tmp_path, monkeypatch) as site:
        for name in RELEASES:
            make_release(tmp_path, name)
        monkeypatch.setenv("KILN_ADVISORIES", str(advisories.write(tmp_path / "advisories.db", ADVISORIES)))
        yield site


def ids(findings, **wanted):
    return [each["id"] for each in findings if wanted.items() <= each.items()]


def test_a_scan_lists_what_is_open_whatever_the_users_own_grype_ignores(site, monkeypatch):
    (site.folder / ".grype.yaml").write_text("ignore:\n  - vulnerability: CVE-2099-2\n")
    monkeypatch.chdir(site.folder)
    monkeypatch.setenv("GRYPE_CONFIG", str(site.folder / ".grype.yaml"))
    done = attempt("scan", site.layout("new"), "--fail-on", "critical")
    assert done.status == 1
    assert " ".join(done.out.split()).endswith(
        "advisories built 2026-12-30T00:00:00Z verdicts all, with their signatures unchecked Open: 3 "
        "critical CVE-2099-2 libpng@1.6.58 in pillow fixed in 1.6.59 "
        "high CVE-2099-1 sysroot_linux-64@2.34 fixed in 2.40 "
        "low GHSA-bbbb-bbbb-bbbb vllm@0.36.0+new fixed in 0.40.0 "
        "Not scanned, for want of a version or a CPE: 1 dav1d@unknown in pillow"
    )
    changes = report("diff", site.layout("old"), site.layout("new"))["findings"]
    assert {kind: ids(group) for kind, group in changes.items()} == {
        "added": ["CVE-2099-2"],
        "mended": ["GHSA-aaaa-aaaa-aaaa"],
        "judged": [],
    }


def test_the_policy_refuses_a_worse_release_until_its_signer_excuses_it_and_never_a_rollback(
    site, monkeypatch
):
    (ours, public), (theirs, _) = site.key("ours"), site.key("theirs")
    old, new, later = (site.push(name, "--sign", ours) for name in RELEASES)
    kiln("pin", "prod", old)
    assert (
        "no new finding of severity high"
        in kiln("policy", "prod", "--signer", public, "--refuse-new", "high").out
    )
    kiln("vex", new, "CVE-2099-2", "--package", "libpng", *EXCUSE, "--sign", theirs)
    message = refused("pin", "prod", new)
    assert "critical  CVE-2099-2  pkg:generic/libpng@1.6.58" in message
    assert "is not signed by key" in message
    assert "CVE-2099-1" not in message  # the pinned release has it too

    kiln("vex", new, "cve-2099-2", "--package", "libpng", *EXCUSE, "--sign", ours)
    kiln("pin", "prod", new)
    check = [programs.find("cosign"), "verify-attestation", f"--key={public}", "--type=openvex", new]
    done = subprocess.run(
        [*check, "--insecure-ignore-tlog", "--new-bundle-format=false"], capture_output=True
    )
    assert done.returncode == 0, done.stderr
    assert json.loads(base64.b64decode(json.loads(done.stdout)["payload"]))["predicate"] == report(
        "vex", "prod"
    )

    # A verdict goes to the next release only when it is asked to, and a later one replaces it.
    assert "pkg:generic/libpng@1.6.58" in kiln("vex", later, "--from", "prod", "--sign", ours).out
    assert [each["status"] for each in report("vex", later)["statements"]] == ["not_affected"]
    kiln(
        "vex",
        "prod",
        "CVE-2099-2",
        "--package",
        "libpng",
        "--status",
        "affected",
        "-m",
        "Images",
        "--sign",
        ours,
    )
    assert "CVE-2099-2" in ids(report("scan", "prod")["findings"], open=True)

    monkeypatch.delenv("KILN_ADVISORIES")
    assert "set KILN_ADVISORIES" in refused("pin", "prod", later)
    kiln("rollback", "prod")
    kiln("rollback", "prod", "--to", new.partition("@")[2])
    kiln("policy", "prod", "--refuse-new", "nothing")
    kiln("pin", "prod", later)


def test_a_verdict_that_is_copied_to_another_image_does_not_count(site):
    private, public = site.key("ours")
    new, later = site.push("new"), site.push("next")
    kiln("vex", new, "CVE-2099-2", "--package", "libpng", *EXCUSE, "--sign", private)
    source, target = (refs.resolve(name, ledger=site.ledger) for name in (new, later))
    (item,) = source.attestations.layers
    amending.attach(target, item, source.store.document(item))
    message = refused("vex", later, "--key", public)
    assert "is about another image" in message
    assert "has no verdicts" in message


def test_which_channels_run_a_package(site):
    for channel, name in {"prod": "old", "staging": "new"}.items():
        kiln("pin", channel, site.push(name))

    def channels(package):
        return [(each["channel"], each["version"]) for each in report("uses", package)["found"]]

    assert channels("glibc") == [("prod", "2.34"), ("staging", "2.34")]
    assert channels("LibPNG@1.6.58") == [("staging", "1.6.58")]
    assert channels("log4j") == []
    kiln(
        "pin", "by-hand", kiln("push", oci.make_foreign_layout(site.folder / "f"), site.repository).last_line
    )
    assert "cannot say for by-hand" in refused("uses", "log4j")


def test_bad_input_is_named(site):
    layout, (private, _) = site.layout("new"), site.key("ours")
    (junk := site.folder / "junk.tar.zst").write_text("<html>Access denied</html>")
    assert f"cannot read {junk}: grype" in refused("scan", layout, "--advisories", junk)
    assert "there is no database" in refused("scan", layout, "--advisories", site.folder / "absent.db")
    verdict = ("CVE-2099-2", "--package", "libpng", *EXCUSE, "--sign", private)
    assert "push or export it first" in refused("vex", layout, *verdict)
    pushed = site.push("new")
    assert "has no package libpgn" in refused("vex", pushed, *verdict, "--package", "libpgn")
    assert "--sign" in refused("vex", pushed, *verdict[:-2], status=2)
    assert "has no notices" in refused("notices", layout)
    (layout / "sbom.spdx.json").write_bytes((site.layout("old") / "sbom.spdx.json").read_bytes())
    assert "describes another image" in refused("scan", layout)


STEPS = """
    kiln() { "$PYTHON" -S kit/kiln "$@"; }
    kiln pin prod "$(kiln import old.tar)" > /dev/null
    kiln policy prod --signer ours.pub --refuse-new high > /dev/null
    new=$(kiln import new.tar)
    if kiln pin prod "$new" 2> refusal; then exit 1; fi
    kiln vex "$new" CVE-2099-2 --package libpng --status not_affected -m "Text only" --sign ours.key
    kiln import new.tar > /dev/null
    kiln diff prod "$new" > diff
    kiln pin prod "$new" > /dev/null
    kiln verify prod > /dev/null
    kiln scan prod --json > scan
"""


def test_from_a_kit_with_no_registry_verdicts_arrive_and_the_sites_own_outlast_an_import(site):
    private, _ = site.key("ours")
    old, new = (site.push(name, "--sign", private) for name in ("old", "new"))
    kiln(
        "vex",
        new,
        "CVE-2099-1",
        "--package",
        "glibc",
        "--status",
        "fixed",
        "-m",
        "Backported",
        "--sign",
        private,
    )
    kiln("export", old, site.folder / "old.tar")
    kiln("export", new, site.folder / "new.tar", "--base", old)
    kiln("kit", site.folder / "kit", "--python", "{}.{}".format(*sys.version_info))
    bare = {
        "PATH": "/usr/bin:/bin",
        "HOME": str(site.folder / "home"),
        "PYTHON": str(Path(sys.executable).resolve()),
        "COSIGN_PASSWORD": "for tests",
        "KILN_ADVISORIES": "advisories.db",
        **dict.fromkeys(("HTTP_PROXY", "HTTPS_PROXY"), "http://127.0.0.1:1"),
    }
    done = subprocess.run(["sh", "-ec", STEPS], cwd=site.folder, env=bare, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "critical  CVE-2099-2" in (site.folder / "refusal").read_text()
    shown = " ".join((site.folder / "diff").read_text().split())
    assert (
        "added critical CVE-2099-2 libpng@1.6.58 in pillow fixed in 1.6.59 not_affected: Text only" in shown
    )
    assert "mended medium GHSA-aaaa-aaaa-aaaa CVE-2099-3 pillow@12.0.0" in shown
    assert "judged high CVE-2099-1 sysroot_linux-64@2.34 fixed in 2.40 fixed: Backported" in shown
    scan = json.loads((site.folder / "scan").read_bytes())
    assert scan["digest"] == new.partition("@")[2]
    assert ids(scan["findings"], open=True) == ["GHSA-bbbb-bbbb-bbbb"]

    manual = (Path(__file__).parents[3] / "docs/operate/security-reviews.md").read_text()
    steps = re.search(r"## Scan the proxy.*?```sh\n(.*?)```", manual, re.DOTALL)[1]
    found = subprocess.check_output(["sh", "-ec", steps], cwd=site.folder, env=bare, text=True)
    assert set(re.findall(r"(?:GHSA|CVE)-\w+", found)) == {"GHSA-cccc", "GHSA-dddd", "CVE-2099"}
