"""tests/host/image/test_fast_start.py starts the whole server with its kernels from the image."""

import os
from pathlib import Path
from unittest import mock

import pytest
from vllm.v1.worker.gpu_worker import Worker

from kiln_vllm.features.fast_start import starting


@pytest.mark.patch("fast-start")
def test_a_rank_takes_the_images_kernels_before_it_does_anything_else(monkeypatch):
    monkeypatch.setattr(starting, "use_precompiled_kernels", mock.Mock(side_effect=InterruptedError))
    with pytest.raises(InterruptedError):
        Worker(None, 0, 0, "")


def test_a_fork_returns_its_result():
    assert starting.in_a_fork(os.getppid) == os.getpid()


def test_a_kernel_that_the_cache_cannot_take_goes_to_tmp(tmp_path, monkeypatch):
    from kiln_vllm.features.fast_start.triton_cache import Spilling

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    opened = Spilling("KEY")
    # Nothing can be made under a file, as nothing can on a full volume.
    (tmp_path / "KEY").rmdir()
    (tmp_path / "KEY").touch()
    for manager in (opened, Spilling("KEY")):
        assert Path(manager.put(b"code", "a.cubin")).read_bytes() == b"code"
