"""Commands that run the image's Python and the checks' tools outside the image, on any Linux."""

import shutil
from pathlib import Path
from typing import Any

from rattler.package_streaming import extract

from kiln.build.builders.places import PYTHON
from kiln.system import programs

# The libraries are named to the loader, because LD_LIBRARY_PATH would reach the host's own programs too.
# Python finds pyvenv.cfg by the name that it was started under.
_SCRIPT = """\
#!{out}/libexec/bash
start() {{ exec {loader} --library-path {libraries} --argv0 "{out}/bin/${{1##*/}}" "$@"; }}
{line} "$@"
"""


def build(spec: dict[str, Any], out: Path) -> None:
    usr, site = Path(spec["system"], "usr"), out / "lib" / PYTHON / "site-packages"
    loader, libraries = usr / "lib64/ld-linux-x86-64.so.2", f"{usr}/lib64:{usr}/lib"
    for folder in (site, out / "bin", out / "libexec"):
        folder.mkdir(parents=True)

    extract(Path(shutil.copy(spec["patchelf"], "patchelf.conda")), Path("patchelf"))
    bash = Path(shutil.copyfile(usr / "bin/bash", out / "libexec/bash"))
    bash.chmod(0o755)
    patchelf = [str(loader), "--library-path", libraries, "patchelf/bin/patchelf"]
    for change in (["--set-interpreter", str(loader)], ["--force-rpath", "--set-rpath", libraries]):
        programs.run([*patchelf, *change, bash], timeout=None).require()

    for name, line in spec["lines"].items():
        (out / "bin" / name).write_text(
            _SCRIPT.format(out=out, loader=loader, libraries=libraries, line=line)
        )
        (out / "bin" / name).chmod(0o755)
    (out / "pyvenv.cfg").write_text(f"home = {usr}/bin\n")
    (site / "kiln.pth").write_text(f"import site; site.addsitedir({spec['packages']!r})\n")
    (out / "setup").write_text(f"export PATH={out}/bin\n")
