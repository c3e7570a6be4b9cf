"""`kiln lock`, with the real resolvers, in a checkout whose wheels are a few small ones on loopback."""

import json
import re
import shutil
import subprocess
from datetime import datetime, timezone

import pytest

from kiln.build.pins import conda
from tests.host.build.checkout import Checkout, scratch_cache
from tests.host.build.small_index import NEEDS, PYTHON, SINCE, WANTED, opened, vllm_tree
from tests.support.package_index import wheel

PASSWORD = "hunter2:@/%"


@pytest.fixture
def site(flake, tmp_path):
    with opened(flake, tmp_path) as made:
        yield made


def test_one_package_moves_with_only_what_it_forces(site):
    site.public.add("requests", "2.1", "urllib3>=2", "idna", uploaded=SINCE)
    for name in ("urllib3", "idna", "torch"):
        site.public.add(name, "3.0", uploaded=SINCE)
    assert site.lock("Requests")[0] == {"requests": "2.1", "urllib3": "3.0"}
    site.public.add("six", "1.0")
    site.want("six")
    assert site.lock("--sync")[0] == {"six": "1.0"}

    before = site.text()
    moves, said = site.lock("requests")
    assert (moves, site.text()) == ({}, before)
    assert "requests stays at 2.1" in said
    assert "did you mean requests?" in site.refused("reqeusts", status=2)


def test_a_private_index_with_a_password(site):
    private = site.index("private", dated=False, hashes=False, login=f"me:{PASSWORD}")
    plugin = private.add("acme-plugin", "1.0", "vllm")
    site.public.add("idna", "2.0")
    private.add("idna", "1.0", tag="cp310-cp310-linux_x86_64")  # which must not hide the pinned file
    site.want("acme-plugin")
    assert "acme-plugin" in site.refused("--sync")
    assert "401" in site.refused("--sync", PIP_EXTRA_INDEX_URL=private.url.replace("me:", "you:"))
    assert site.lock("--sync", PIP_EXTRA_INDEX_URL=private.url)[0] == {"acme-plugin": "1.0"}
    assert site.pins()["wheel", "acme-plugin"].file == plugin.name
    assert not re.search(r"://|127\.0\.0\.1|hunter2", "".join(site.text().values()))

    site.public.add("acme-plugin", "99.0")
    assert "may be a stranger's" in site.refused("acme-plugin", PIP_EXTRA_INDEX_URL=private.url)


def test_partial_mirrors_do_not_stop_a_lock(site):
    mirrors = [site.index(name, dated=False) for name in ("one", "other")]
    for version, mirror in zip(("0.1", "0.2"), mirrors, strict=True):
        for index in (mirror, site.public):
            index.add("six", version)
    mirrors[0].add("idna", "0.1")  # which the index that the pin came from has dropped
    site.public.add("idna", "2.0")
    site.public.add("six", "1.0")
    site.want("six")
    moves, _ = site.lock("idna", PIP_EXTRA_INDEX_URL=" ".join(mirror.url for mirror in mirrors))
    assert moves == {"idna": "2.0", "six": "1.0"}


def test_an_edit_during_a_lock_is_kept_and_is_not_built_until_it_is_locked(site):
    site.public.add("six", "1.0")
    site.public.add("idna", "2.0")
    answer = site.public.answer

    def edit_and_answer(path):
        site.public.answer = answer
        site.want("six")
        return answer(path)

    site.public.answer = edit_and_answer
    assert "wanted.toml was edited while" in site.checkout.kiln("lock", "idna", env=site.env).stderr
    assert "is not what is locked" in site.checkout.kiln("build", env=site.env).stderr
    assert site.lock("--sync")[0] == {"six": "1.0"}


def test_pips_configuration_file_proxy_certificate_and_netrc_are_followed(site, tmp_path):
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    command = ["openssl", "req", "-x509", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes"]
    command += ["-subj", "/CN=index", "-addext", "subjectAltName=IP:127.0.0.1"]
    command += ["-addext", "basicConstraints=critical,CA:FALSE", "-keyout", key, "-out", certificate]
    subprocess.run(command, check=True, capture_output=True)
    private = site.index("private", (certificate, key), dated=False, hashes=False, login="me:hunter2")
    private.add("acme-plugin", "1.0")
    (tmp_path / "netrc").write_text("machine 127.0.0.1 login me password hunter2\n")
    configuration = tmp_path / "pip.conf"
    configuration.write_text(f"[global]\nextra-index-url = {private.address}/simple\n")
    env = {"PIP_CONFIG_FILE": str(configuration), "NETRC": str(tmp_path / "netrc")}
    env |= {"REQUESTS_CA_BUNDLE": "", "CURL_CA_BUNDLE": ""}  # pip prefers these to its own setting
    site.want("acme-plugin")
    assert "certificate" in site.refused("--sync", **env)
    configuration.write_text(f"{configuration.read_text()}cert = {certificate}\n")
    assert site.lock("--sync", **env)[0] == {"acme-plugin": "1.0"}

    behind = site.index("behind")
    site.checkout.edit(WANTED, '"acme-plugin", ', "")
    env = {"PIP_INDEX_URL": behind.url, "PIP_PROXY": site.public.address, "NO_PROXY": "", "no_proxy": ""}
    assert site.lock("--sync", **env)[0] == {"acme-plugin": None}
    assert behind.asked == []


def test_a_local_wheel(site, tmp_path):
    plugin = wheel(tmp_path / "my $wheels", "acme-plugin", "1.0", "vllm")
    site.want(f"acme-plugin @ {plugin.as_uri()}")
    assert site.lock("--sync")[0] == {"acme-plugin": "1.0"}
    first = site.pins()["wheel", "acme-plugin"]
    assert first.local
    assert str(tmp_path) not in site.text()["wheels.json"]
    wheel(plugin.parent, "acme-plugin", "1.0", "vllm", "idna")
    assert site.lock("--sync")[0] == {"acme-plugin": "1.0"}
    assert site.pins()["wheel", "acme-plugin"].sha256 != first.sha256

    shutil.rmtree(plugin.parent)
    assert site.lock("--sync")[0] == {}
    site.want(wheel(tmp_path, "old", "1.0", tag="cp310-cp310-linux_x86_64"))
    assert "it has old-1.0-cp310" in site.refused("--sync")


def test_a_bound_is_overridden(site):
    site.public.add("requests", "3.0")
    site.want("requests>=3")
    assert "override = " in site.refused("--sync")
    site.checkout.edit(WANTED, "sdists", 'override = ["nothing>1", "requests>=3"]\nsdists')
    assert "nothing>1, which nothing needs" in site.refused("--sync")
    site.checkout.edit(WANTED, '"nothing>1", ', "")
    assert site.lock("--sync")[0] == {"requests": "3.0", "urllib3": None, "idna": None}


def test_a_package_for_cuda_12_is_named(site):
    site.public.add("cupy-cuda12x", "13.0")
    site.public.add("nccl-cu13", "1.0")
    linked = {"cache/ops.so": b"\0libcudart.so.12\0"}
    site.public.add("cache", "1.0", "cupy-cuda12x", "nccl-cu13", tag="cp312-cp312-linux_x86_64", files=linked)
    site.want("cache")
    warned = re.findall(
        r"warning: (\S+) \S+ is built for CUDA 12, and the image has CUDA 13", site.lock("--sync")[1]
    )
    assert warned == ["cache", "cupy-cuda12x"]


def test_a_mirror_with_no_upload_times(site):
    site.public.add("six", "1.0", uploaded=SINCE)
    site.public.add("idna", "2.0", uploaded=SINCE)
    site.want("six")
    assert "`kiln lock PACKAGE` lets" in site.refused("--sync")
    site.public.dated = False
    assert re.search("gives no upload times.*--ignore-as-of", site.refused("--sync"), re.DOTALL)
    assert site.lock("--sync", "--ignore-as-of")[0] == {"six": "1.0"}


def test_a_vllm_of_ones_own(site, tmp_path):
    fork = Checkout.of(vllm_tree(tmp_path / "fork", **{"csrc/other.cu": "// edited\n"}))
    commit = fork.git("rev-parse", "HEAD")
    files = PYTHON | {"vllm/_version.py": f"commit_id = 'g{commit[:9]}'"}
    built = wheel(tmp_path / "dist", "vllm", f"1.1.dev1+g{commit[:9]}", *NEEDS, files=files)
    assert "--source" in site.refused("--vllm", built, status=2)
    assert "no csrc/" in site.refused("--vllm", built, "--source", tmp_path / "dist")
    published = site.pins()

    moves, said = site.lock("--vllm", built, "--source", fork.root)
    assert moves == {"vllm": f"1.1.dev1+g{commit[:9]}", "vllm's source": commit[:12]}
    assert "warning" not in said
    pins = site.pins()
    assert pins["sdist", "vllm"].commit == commit
    assert pins["marlin-source", "vllm"].sha256 == published["sdist", "vllm"].sha256

    site.public.add("six", "1.0")
    site.want("six")
    elsewhere = {"KILN_CACHE": str(scratch_cache(tmp_path / "another machine"))}
    assert f"{built.name}, sha256 {pins['wheel', 'vllm'].sha256}" in site.refused("--sync", **elsewhere)
    assert site.lock("--sync")[0] == {"six": "1.0"}
    assert site.pins().items() >= pins.items()

    vllm_tree(fork.root, **{"csrc/quantization/marlin/marlin.cu": "// edited\n", "vllm/engine.py": ""})
    said = site.lock("--vllm", built, "--source", fork.root)[1]
    assert "not committed" in said
    assert "not built from this source" in said
    assert ("marlin-source", "vllm") not in site.pins()

    site.lock("--vllm", "1.0")
    assert site.pins().items() >= published.items()
    assert "vllm-wheel" not in site.text()["wanted.toml"]


def test_one_system_package_moves_with_only_what_it_forces(tmp_path, monkeypatch):
    def record(name, version, *depends):
        about = {"name": name, "version": version, "build": "h0_0", "build_number": 0, "subdir": "linux-64"}
        return f"{name}-{version}-h0_0.conda", about | {
            "depends": depends,
            "sha256": "0" * 64,
            "timestamp": 10**12,
        }

    def publish(*versions):
        records = [record("bash", v) for v in versions] + [record("libssl", v) for v in versions]
        records += [record("openssl", v, f"libssl =={v}") for v in versions]
        for subdir, packages in {"linux-64": dict(records), "noarch": {}}.items():
            (folder := tmp_path / versions[-1] / "conda-forge" / subdir).mkdir(parents=True)
            text = json.dumps({"info": {"subdir": subdir}, "packages.conda": packages})
            (folder / "repodata.json").write_text(text)
        monkeypatch.setenv("CONDA_CHANNEL_ALIAS", (tmp_path / versions[-1]).as_uri())

    def solved(*how):
        return conda.solve(["bash", "openssl"], "2.34", datetime.now(timezone.utc), *how)

    publish("1")
    held = solved()
    publish("1", "2")
    assert sorted(solved(held)) == sorted(held)
    moved = {pin.name: pin.version for pin in solved(held, ["openssl"])}
    assert moved == {"bash": "1", "libssl": "2", "openssl": "2"}
