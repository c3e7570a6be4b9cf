"""Hashes of the GPU code in shared libraries, read with no CUDA tool and no GPU."""

from kiln.build.gpucode.audit import marlin_of, summary
from kiln.build.gpucode.library import scan
from kiln.build.gpucode.listing import changed_kernels, covers, inventory

__all__ = ["changed_kernels", "covers", "inventory", "marlin_of", "scan", "summary"]
