"""Give the image's Python `os.memfd_create`, which vLLM calls and conda-forge's build lacks.

kiln_memfd.pth runs this in every interpreter, so it imports nothing slow, and no part of `kiln`.
"""

import os

FLAGS = {"MFD_CLOEXEC": 1, "MFD_ALLOW_SEALING": 2, "MFD_HUGETLB": 4}


def memfd_create(name: str | bytes, flags: int = FLAGS["MFD_CLOEXEC"]) -> int:
    import ctypes

    if b"\0" in (encoded := os.fsencode(name)):
        raise ValueError("embedded null byte")
    descriptor: int = ctypes.CDLL(None, use_errno=True).memfd_create(encoded, flags)
    if descriptor < 0:
        raise OSError(code := ctypes.get_errno(), os.strerror(code))
    return descriptor


if not hasattr(os, "memfd_create"):
    vars(os).update(FLAGS, memfd_create=memfd_create)
