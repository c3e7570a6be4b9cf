"""tests/host/image/test_fast_start.py starts the whole server with its kernels from the image."""

import os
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
