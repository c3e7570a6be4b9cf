"""Will builders run in Nix's sandbox? kiln asks before it downloads or builds anything."""

import getpass
import os
import re
import shutil
from pathlib import Path

from kiln.errors import KilnError
from kiln.system import programs

CONFIG = Path("/etc/nix/nix.conf")
REFUSED = r"kernel namespaces|unable to start build process|setting up a private mount|uid_map"

# A daemon ignores an ordinary user's `sandbox` setting, so only a builder can tell. This one is a program
# of the host's, which a sandbox hides. It never makes its output, so no earlier answer is reused.
PROBE = """derivation {
  name = "kiln-sandbox-probe"; system = "x86_64-linux"; builder = "/usr/bin/env"; seen = "the host";
  preferLocalBuild = true; allowSubstitutes = false;
}"""


def refusal() -> KilnError:
    """Nix builds for itself whenever it can write to /nix, so a daemon helps only once /nix is root's."""
    steps = ["sudo apt-get install nix-setup-systemd", f"sudo usermod -aG nix-users {getpass.getuser()}"]
    if os.access("/nix/var/nix", os.W_OK):
        steps.insert(0, "sudo chown -R root: /nix")
    if CONFIG.exists() and re.search(r"(?m)^build-users-group *= *$", CONFIG.read_text()):
        steps.insert(0, f"sudo mv {CONFIG} {CONFIG}.old")
    steps += [f"echo 'sandbox = true' | sudo tee -a {CONFIG}", "sudo systemctl restart nix-daemon"]
    mend = (
        "Either allow unprivileged user namespaces, which Ubuntu 24.04 restricts:\n"
        "  sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0\n"
        "or build through the Nix daemon, and log in again after these:\n  " + "\n  ".join(steps)
        if os.geteuid()
        else "In a container, it needs --privileged."
    )
    return KilnError(f"this host does not let Nix make its sandbox. {mend}")


def require_namespaces() -> None:
    """What Nix needs of the kernel to build as this user. Asking this needs no Nix."""
    trial = ["unshare", "--map-root-user", "--mount", "true"]
    if os.geteuid() and shutil.which("unshare") and not programs.run(trial, timeout=None).ok:
        raise refusal()


def judge(log: str, where: str) -> None:
    """Read the log of building PROBE."""
    if re.search(r"(?m)^seen=the host$", log):
        raise KilnError(
            f"{where} builds with no sandbox, so that machine's own files could get into the image. "
            f"A daemon takes this setting only from root: put `sandbox = true` in its {CONFIG} (Debian's "
            "says false), and run `sudo systemctl restart nix-daemon`"
        )
