"""Install Nix if it is missing, and run it with the settings that kiln's builds need."""

import grp
import json
import os
import re
import shutil
import sys
from collections import deque
from collections.abc import Collection
from functools import cache
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from kiln.build.setup import apt, sandbox
from kiln.errors import KilnError
from kiln.system import files, programs
from kiln.system.progress import Steps, say
from kiln.system.text import printable_lines

FEATURES = "extra-experimental-features = nix-command flakes"
_OLDEST = (2, 8)
_GET_NIX = "Install version 2.8 or later: https://nixos.org/download"
_BUILDER_MEMORY = 2 << 30
_CAUSES = {
    r"No space left on device|disk is full|Disk quota exceeded": (
        "the disk is full. Free some space (`kiln clean` drops old builds and keeps the downloads) "
        "and run the command again: finished steps are kept"
    ),
    r"/nix/(var|store/\.links).*(Permission denied|not permitted)|cannot connect to (daemon|socket)": (
        "/nix is not yours, and no Nix daemon answers you. Start it (`sudo systemctl start nix-daemon`), and "
        "on Debian or Ubuntu join its group (`sudo usermod -aG nix-users $USER`, then log in again)"
    ),
}


def _install() -> None:
    apt.install("nix-bin", elsewhere=f"Nix is missing. {_GET_NIX}")
    if not sandbox.CONFIG.exists():
        with files.scratch() as folder:
            config = folder / "nix.conf"
            config.write_text(f"{FEATURES}\nsandbox = true\nmax-jobs = {jobs()}\nbuild-users-group =\n")
            apt.as_root("install", "-D", "-m644", str(config), str(sandbox.CONFIG))


def _require_version() -> None:
    said = programs.run(["nix", "--version"], timeout=None).require("Nix does not start").output.strip()
    found = re.search(r"(\d+)\.(\d+)", said)
    if not found or (int(found[1]), int(found[2])) < _OLDEST:
        raise KilnError(f"{shutil.which('nix')} is {said}, which is too old. {_GET_NIX}")


@cache
def ensure() -> None:
    if (os.uname().sysname, os.uname().machine) != ("Linux", "x86_64"):
        raise KilnError("building needs Linux on x86-64")
    if not Path("/nix").exists():
        sandbox.require_namespaces()  # while a daemon can still be installed with nothing to undo
    if not shutil.which("nix"):
        _install()
    _require_version()
    if not Path("/nix").exists():
        say("making /nix")
        # Without /nix/var/nix, Nix 2.26 keeps a user's store under $HOME, where `result` cannot point.
        folders = ["/nix", "/nix/var", "/nix/var/nix"]
        apt.as_root("install", "-d", "-m755", f"-o{os.getuid()}", f"-g{os.getgid()}", *folders)
    # Versions list their features in different ways, but all refuse a flake in the same words.
    if "experimental" in programs.run(["nix", "flake", "metadata", "path:/dev/null"], timeout=None).errors:
        say(f"to use plain `nix build` as well, add this line to ~/.config/nix/nix.conf: {FEATURES}")


@cache
def _user_settings() -> dict[str, Any]:
    command = ["nix", "--extra-experimental-features", "nix-command", "show-config", "--json"]
    done = programs.run(command, timeout=None).require("Nix cannot read its configuration")
    return {name: setting["value"] for name, setting in json.loads(done.stdout).items()}


def jobs() -> int:
    """How many builders this machine can run at once."""
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return max(1, min(os.cpu_count() or 1, memory // _BUILDER_MEMORY))


def environment() -> dict[str, str]:
    """Settings for this process's Nix commands only, laid over the user's own."""
    user = _user_settings()
    # The public cache holds nothing of ours, and asking it costs minutes where it cannot be reached.
    caches = [url for url in user["substituters"] if urlsplit(url).hostname != "cache.nixos.org"]
    lines = [FEATURES, "sandbox = true", "sandbox-fallback = false", f"substituters = {' '.join(caches)}"]
    if user["max-jobs"] == 1:  # Nix's default
        lines.append(f"max-jobs = {jobs()}")
    if user["build-users-group"] not in {group.gr_name for group in grp.getgrall()}:
        lines.append("build-users-group =")
    return {**os.environ, "NIX_CONFIG": "\n".join([*lines, os.environ.get("NIX_CONFIG", "")])}


def _known_failure(log: str) -> KilnError | None:
    if re.search(sandbox.REFUSED, log):
        return sandbox.refusal()
    return next((KilnError(mend) for cause, mend in _CAUSES.items() if re.search(cause, log)), None)


def _attempt(*command: str | Path) -> programs.Finished:
    return programs.run(command, env=environment(), timeout=None)


def capture(*command: str | Path) -> programs.Finished:
    done = _attempt(*command)
    if not done.ok:
        raise _known_failure(done.errors) or KilnError(f"{command[0]} failed:\n{done.errors.strip()}")
    return done


def run(*command: str | Path) -> str:
    """A quiet command's standard output."""
    return capture(*command).output


def query(paths: Collection[str], *what: str) -> list[str]:
    """The words that `nix-store --query` prints for these store paths."""
    return run("nix-store", "--query", *what, *paths).split() if paths else []


def evaluate(*what: str) -> Any:
    """An expression's value. Its warnings are passed on, each only once."""
    done = capture("nix", "eval", "--json", *what)
    for warning in re.findall(r"^trace: (warning: .*)", done.errors, re.MULTILINE):
        _say_once(warning)
    return json.loads(done.stdout)


_say_once = cache(say)


def string(text: str) -> str:
    """`text` as a Nix string, in which nothing is interpolated."""
    return json.dumps(text, ensure_ascii=False).replace("$", "\\$")


def fixed_path(sha256: str, name: str) -> Path | None:
    """Where the store has a file of this hash and name, if it does."""
    if not (shutil.which("nix-store") and Path("/nix/store").is_dir()):
        return None
    path = Path(_attempt("nix-store", "--print-fixed-path", "sha256", sha256, name).output.strip())
    return path if path.is_file() and _attempt("nix-store", "--check-validity", path).ok else None


def _has_remote_builders() -> bool:
    builders = str(_user_settings()["builders"]).strip()
    return Path(builders[1:]).exists() if builders.startswith("@") else bool(builders)


@cache
def require_sandbox() -> None:
    if re.search(r"(?m)^\s*sandbox\s*=\s*false", os.environ.get("NIX_CONFIG", "")):
        say("warning: NIX_CONFIG turns the sandbox off, so this host's own files could get into the image")
        return
    probe = ["nix-build", "--no-out-link", "--expr", sandbox.PROBE]
    log = _attempt(*probe).errors
    if "executing '/usr/bin/env'" not in log and (failure := _known_failure(log)):
        raise failure
    sandbox.judge(log, "the remote builder" if _user_settings()["max-jobs"] == 0 else "Nix")
    if _has_remote_builders() and _user_settings()["max-jobs"] != 0:
        sandbox.judge(_attempt(*probe, "--max-jobs", "0").errors, "the remote builder")


def _pass_on(line: str, steps: Steps) -> None:
    if planned := re.match(r"(?:this|these (\d+)) derivations? will be built", line):
        steps.expect(int(planned[1] or 1))
    elif begun := re.match(r"building '/nix/store/\w+-([^']*)\.drv'( on '[^']*')?", line):
        steps.begin(f"building {begun[1]}{begun[2] or ''}")
    elif not re.fullmatch(r"\s*/nix/store/\S+\n", line):  # the list of what is about to be built
        sys.stderr.write(printable_lines(re.sub(r"\x1b\[[\d;]*m", "", line)))


def show(*command: str | Path, failure: str) -> None:
    """A long command, with its progress passed on to the user."""
    tail: deque[str] = deque(maxlen=200)
    steps = Steps()
    with programs.started(
        command, env=environment(), stdout=programs.DEVNULL, stderr=programs.PIPE
    ) as process:
        assert process.stderr
        for data in process.stderr:
            tail.append(data.decode(errors="replace"))
            _pass_on(tail[-1], steps)
        process.wait()
    if process.returncode:
        raise _known_failure("".join(tail)) or KilnError(failure)
