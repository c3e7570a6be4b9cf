"""The image's own Python, inside the sandbox.

The sandbox has no /lib64, so each program is a copy that names the image's loader by its store path.
"""

import os
import shutil
import subprocess
from pathlib import Path
from typing import Any

from rattler.package_streaming import extract

from kiln.build.builders.places import PYTHON


def environment(spec: dict[str, Any], folder: Path) -> dict[str, str]:
    """Sets up `python3` and `spec["programs"]` in `folder`, and returns the variables to run them with."""
    usr = Path(spec["system"], "usr")
    loader, libraries = usr / "lib64/ld-linux-x86-64.so.2", f"{usr}/lib64:{usr}/lib"
    site = folder / "lib" / PYTHON / "site-packages"
    for each in (site, folder / "bin", folder / "home"):
        each.mkdir(parents=True)
    shutil.copy(spec["patchelf"], "patchelf.conda")
    extract(Path("patchelf.conda"), folder / "patchelf")
    for name, program in {"python3": usr / "bin/python3", **spec["programs"]}.items():
        copy = Path(shutil.copyfile(program, folder / "bin" / name))
        copy.chmod(0o755)
        patchelf = [loader, "--library-path", libraries, folder / "patchelf/bin/patchelf"]
        subprocess.run([*map(str, patchelf), "--set-interpreter", loader, copy], check=True)
    (folder / "pyvenv.cfg").write_text(f"home = {usr}/bin\n")
    # addsitedir, unlike PYTHONPATH, also reads the .pth files that some wheels rely on.
    (site / "kiln.pth").write_text(
        "".join(f"import site; site.addsitedir({each!r})\n" for each in spec["packages"])
    )
    return {
        "PATH": str(folder / "bin"),
        "LD_LIBRARY_PATH": libraries,
        "HOME": str(folder / "home"),
        "USER": "kiln",
        "TMPDIR": os.environ["TMPDIR"],
        "PYTHONUTF8": "1",
        "SSL_CERT_FILE": str(usr / "ssl/cacert.pem"),
        **spec["env"],
    }
