"""conda-forge builds Python against an old glibc, so it lacks some of what vLLM takes for granted."""

import errno
import importlib
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import vllm


def test_python_has_every_system_call_and_flag_that_vllm_names():
    text = "".join(path.read_text() for path in Path(vllm.__file__).parent.rglob("*.py"))
    named = {
        (module, name)
        for module in ("os", "fcntl", "mmap")
        for name in re.findall(rf"{module}\.(?<![\w./-]{module}\.)(\w+)", text)
    }
    assert ("os", "memfd_create") in named
    assert [
        (module, name) for module, name in named if not hasattr(importlib.import_module(module), name)
    ] == []


@pytest.mark.parametrize(("flags", "inherited"), [((), False), ((0,), True)])
def test_a_file_in_memory_has_its_name_and_its_flags(flags, inherited):
    with os.fdopen(os.memfd_create("café", *flags), "w+b", buffering=0) as file:
        file.write(b"held")
        assert os.pread(file.fileno(), 9, 0) == b"held"
        assert Path(f"/proc/self/fd/{file.fileno()}").readlink().name == "memfd:café (deleted)"
        assert os.get_inheritable(file.fileno()) == inherited


def test_a_bad_name_is_an_error():
    with pytest.raises(OSError, match=os.strerror(errno.EINVAL)):
        os.memfd_create("x" * 300)
    with pytest.raises(ValueError, match="null byte"):
        os.memfd_create("a\0b")


def test_an_interpreter_starts_with_it_and_with_neither_kiln_nor_ctypes():
    script = "import os, sys; os.memfd_create; print({'kiln', 'ctypes'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-I", "-c", script], text=True) == "set()\n"
