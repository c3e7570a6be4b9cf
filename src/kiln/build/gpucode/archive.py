"""The machine code in an image's archive of precompiled kernels."""

import re
import zipfile
from collections.abc import Iterator
from pathlib import PurePosixPath
from typing import IO

from kiln.build.gpucode.elf import MAGIC as ELF
from kiln.build.gpucode.elf import DamagedError

MAGIC = b"PK\x03\x04"

_LARGEST = 64 << 20
# An ELF header whose machine is NVIDIA's. CuTeDSL's objects hold their cubin as plain data.
_CUBIN = re.compile(re.escape(ELF) + rb".{12}\xbe\x00", re.DOTALL)


def cubins(file: IO[bytes]) -> Iterator[tuple[str, bytes, bytes]]:
    """For each kernel: its label, its file, and that file from its cubin on."""
    try:
        with zipfile.ZipFile(file) as archive:
            for member in archive.infolist():
                path = PurePosixPath(member.filename)
                if path.suffix not in (".cubin", ".o"):
                    continue
                if member.file_size > _LARGEST:
                    raise DamagedError(f"{path.name} claims to be larger than {_LARGEST >> 20} MiB")
                data = archive.read(member)
                if not (found := _CUBIN.search(data)):
                    raise DamagedError(f"{path.name} holds no machine code")
                yield path.stem, data, data[found.start() :]
    except (zipfile.BadZipFile, EOFError, NotImplementedError) as error:
        raise DamagedError(f"it is not a whole archive: {error}") from error
