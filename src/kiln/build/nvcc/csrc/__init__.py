"""Compile what patches change under vLLM's csrc/. nix/nvcc/csrc.nix joins the steps."""
