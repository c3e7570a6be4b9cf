"""`kiln setup` and `kiln clean` on throwaway machines, with the real seed and a few small pins."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from kiln.build import places
from kiln.build.pins import lockfile
from kiln.build.setup import apt, pinned, tools, venv
from tests.host.build.checkout import scratch_cache
from tests.host.build.machine import USER, can_make_one, machine

needs_machines = pytest.mark.skipif(
    not can_make_one(), reason="a throwaway machine takes root and namespaces"
)
SETUP = "/kiln/kiln setup"
KILNS_CONFIG = "sandbox = true\nbuild-users-group =\n"
OWN_STORE = f"install -d -o {USER} /nix /nix/var /nix/var/nix"


@pytest.fixture(scope="module")
def small_kiln(flake, image, tmp_path_factory):
    """A kiln that pins only the seed and six, and a cache that has their files."""
    image()
    folder = tmp_path_factory.mktemp("small")
    root = shutil.copytree(flake.root, folder / "kiln", ignore=shutil.ignore_patterns("tests"))
    locks = root / "nix/locks"
    seed = lockfile.request(locks / "seed.json")["files"]
    system = [pin for pin in lockfile.read(locks / "system.json") if pin.file in seed]
    six = [pin for pin in lockfile.read(locks / "wheels.json") if pin.name == "six"]
    for lock in set(locks.glob("*.json")) - {locks / "seed.json"}:
        lockfile.write(lock, {}, system if lock.stem == "system" else six)
    for pin in system + six:
        (folder / "files" / pin.sha256).mkdir(parents=True)
        shutil.copyfile(pinned.path(pin), folder / "files" / pin.sha256 / pin.file)
    yield root, folder / "files"
    shutil.rmtree(folder)


@pytest.fixture
def host(small_kiln, tmp_path):
    """The Nix programs are there, but /nix is not."""
    python = venv.python("cli").parents[1]
    with machine(tmp_path / "host", [(small_kiln[0], "/kiln"), (python, python)]) as made:
        cache = made.root / "home" / USER / ".cache/kiln"
        shutil.copytree(small_kiln[1], cache / "files")
        (cache / "python").mkdir()
        (cache / "python" / python.name).symlink_to(python)
        made.run(f"chown -hR {USER}: /home/{USER}")
        yield made


def start_daemon(on):
    on.run('test ! -e /run/daemon || kill "$(cat /run/daemon)"; rm -f /nix/var/nix/daemon-socket/socket')
    on.run("install -d -m770 -g nix-users /nix/var/nix/daemon-socket")
    on.serve("nix-daemon & echo $! > /run/daemon", ready="test -S /nix/var/nix/daemon-socket/socket")


def refused(done):
    assert done.returncode == 1, done.stderr
    assert not re.search("Traceback|downloading|adding", done.stderr)
    return done.stderr


@needs_machines
def test_the_advice_for_a_host_without_user_namespaces_leads_to_a_build_through_the_daemon(host):
    said = refused(host.attempt(SETUP, USER, jailed=True))
    assert "does not let Nix make its sandbox" in said
    assert "chown" not in said
    assert not (host.root / "nix").exists()

    # As an earlier kiln left such a host.
    host.run(OWN_STORE)
    (host.root / "etc/nix/nix.conf").write_text(KILNS_CONFIG)
    advice = refused(host.attempt(SETUP, USER, jailed=True)).partition("after these:\n")[2]
    move, chown, install, join, switch_on, restart = (s.replace("sudo ", "") for s in advice.splitlines())
    host.run(f"{move}; {chown}")
    assert (install.split()[-1], restart.split()[-1]) == ("nix-setup-systemd", "nix-daemon")
    (host.root / "etc/nix/nix.conf").write_text("sandbox = false\n")  # what that package installs
    start_daemon(host)
    assert "join its group" in refused(host.attempt(SETUP, USER, jailed=True))
    host.run(join)
    assert "builds with no sandbox" in refused(host.attempt(SETUP, USER, jailed=True))
    host.run(switch_on)
    start_daemon(host)
    assert "building kiln-inputs" in host.run(SETUP, USER, jailed=True).stderr
    assert host.run("stat -Lc %U .cache/kiln/roots/*", USER).stdout == "root\n"

    # Freeing the disk takes kiln's unused paths, and neither its downloads nor another program's paths.
    host.run("echo theirs > notes; nix-store --add notes; mkdir -p .cache/kiln/tools/old-0123456789ab", USER)
    host.run("mkdir .cache/kiln/local; cp notes .cache/kiln/local", USER)

    def clean(options):
        freed = json.loads(host.run(f"/kiln/kiln clean --json {options}", USER).stdout)
        return freed, {
            path.name[33:] for path in (host.root / "nix/store").glob("[!.]*") if path.suffix != ".lock"
        }

    foreseen, before = clean("--dry-run")
    freed, left = clean("")
    assert freed == foreseen | {"dry_run": False}
    assert before - left == {"source", "kiln-sandbox-probe.drv"}
    assert [Path(folder).name for folder in freed["cache_folders"]] == ["old-0123456789ab", "files"]
    assert "building" not in host.run(SETUP, USER, jailed=True).stderr
    foreseen, _ = clean("--all --dry-run")
    freed, left = clean("--all")
    assert (freed["store_bytes"], left) == (foreseen["store_bytes"], {"notes"})
    host.run("test -e .cache/kiln/local/notes", USER)


def unpacked_sshd():
    """Not installed, since Debian's package starts a server on every interface."""
    folder = places.cache() / "tools/openssh-server"
    if not folder.exists():
        apt.unpack("openssh-server libwrap0", folder, elsewhere="this test unpacks Debian's OpenSSH server")
    return folder


@needs_machines
def test_an_ordinary_user_builds_on_a_remote_builder(host, tmp_path):
    with machine(tmp_path / "builder", [(unpacked_sshd(), "/sshd")], network_of=host) as builder:
        host.run("mkdir .ssh; ssh-keygen -qt ed25519 -N '' -f .ssh/id_ed25519", USER)
        builder.run("ssh-keygen -qt ed25519 -N '' -f /etc/host-key")
        ssh = host.root / "home" / USER / ".ssh"
        (ssh / "known_hosts").write_text(f"localhost {(builder.root / 'etc/host-key.pub').read_text()}")
        shutil.copy(ssh / "id_ed25519.pub", builder.root / "etc/authorized")
        helpers = {"SshdSessionPath": "sshd-session", "SshdAuthPath": "sshd-auth"}  # from OpenSSH 9.8 on
        options = [
            f"{key} /sshd/usr/lib/openssh/{name}"
            for key, name in helpers.items()
            if (unpacked_sshd() / "usr/lib/openssh" / name).exists()
        ]
        options += ["ListenAddress 127.0.0.1", "HostKey /etc/host-key", "AuthorizedKeysFile /etc/authorized"]
        (builder.root / "etc/sshd_config").write_text("\n".join([*options, "PidFile /run/sshd.pid", ""]))
        sshd = "LD_LIBRARY_PATH=/sshd/usr/lib/x86_64-linux-gnu /sshd/usr/sbin/sshd -De -f /etc/sshd_config"
        builder.serve(sshd, ready="test -e /run/sshd.pid")

        host.run(OWN_STORE)
        remote = "builders = ssh://root@localhost x86_64-linux - 2\n"
        (host.root / "etc/nix/nix.conf").write_text(KILNS_CONFIG + remote)
        (builder.root / "etc/nix/nix.conf").write_text("sandbox = false\nsubstituters =\n")
        assert "the remote builder builds with no sandbox" in refused(host.attempt(SETUP, USER))
        (builder.root / "etc/nix/nix.conf").write_text("sandbox = true\nsubstituters =\n")
        assert "building kiln-inputs on 'ssh://root@localhost'" in host.run(SETUP, USER).stderr
        built = host.run("readlink -f .cache/kiln/roots/*", USER).stdout.strip()
        assert builder.run(f"cat {built}").stdout == host.run(f"cat {built}").stdout


def test_a_nix_that_is_too_old_is_named(tmp_path):
    (tmp_path / "nix").write_text("#!/bin/sh\necho 'nix (Nix) 2.3.16'\n")
    (tmp_path / "nix").chmod(0o755)
    env = os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    done = subprocess.run([places.flake() / "kiln", "setup"], env=env, capture_output=True, text=True)
    assert "2.3.16, which is too old" in refused(done)


def test_the_pinned_tools_start_where_there_is_no_loader_in_lib64(tmp_path):
    """As on NixOS, the host's own shell and Python have a loader elsewhere."""
    loader = Path("/lib64/ld-linux-x86-64.so.2")
    (tmp_path / "lib64").mkdir()
    shutil.copy(loader, tmp_path / "lib64/elsewhere.so")
    shell = Path(shutil.copy("/bin/sh", tmp_path))
    shell.write_bytes(
        shell.read_bytes().replace(bytes(loader), b"/lib64/elsewhere.so".ljust(len(bytes(loader)), b"\0"))
    )
    hide = 'mount --bind "$0/sh" /bin/sh && mount --bind "$0/lib64" /lib64 && exec /lib64/elsewhere.so "$@"'
    program = (
        "import subprocess, sys; sys.path[:0] = sys.argv[1:]; from kiln.build.setup import tools\n"
        "for name in ('crane', 'cosign'): subprocess.run([tools.find(name), 'version'], check=True)"
    )
    cache = scratch_cache(tmp_path / "cache")
    for name in ("crane", "cosign"):
        folder = tools.installed(name).parents[1]
        shutil.copytree(folder, cache / "tools" / folder.name, symlinks=True)
    command = ["unshare", "-Urm", "sh", "-c", hide, tmp_path, sys.executable, "-c", program, *sys.path]
    done = subprocess.run(
        command, env=os.environ | {"KILN_CACHE": str(cache)}, capture_output=True, text=True
    )
    shutil.rmtree(cache)
    assert done.returncode == 0, done.stderr
    pinned_versions = [
        dict(lockfile.versions(places.locks() / f"tools/{n}.json"))[n] for n in ("crane", "cosign")
    ]
    assert all(version in done.stdout for version in pinned_versions)
