"""Kernels that Triton, CuTeDSL and DeepGEMM would compile at start-up, compiled with the image instead."""
