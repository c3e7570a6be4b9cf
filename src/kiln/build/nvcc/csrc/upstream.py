"""vLLM's sources as pinned, and the operator schemas that its wheel's libraries declare."""

import io
import json
import re
import zipfile
from pathlib import Path
from typing import IO, Any

from kiln.build.gpucode.elf import Elf
from kiln.build.patching import folder
from kiln.build.patching.pinned import read_sources


def build(spec: dict[str, Any], out: Path) -> None:
    folder.write(out / "tree", read_sources(Path(spec["sdist"])))
    with zipfile.ZipFile(spec["wheel"]) as wheel:
        libraries = filter(None, (re.fullmatch(r"vllm/(\w+)\.abi3\.so", name) for name in wheel.namelist()))
        found = {library[1]: schemas(io.BytesIO(wheel.read(library[0]))) for library in libraries}
    (out / "schemas.json").write_text(json.dumps(found))


def schemas(library: IO[bytes]) -> list[str]:
    strings = Elf(library).contents(".rodata").split(b"\0")
    return [text.decode(errors="replace") for text in strings if re.search(rb"\)\s*->", text)]
