# Control, with kiln's kernels for the small steps of a decode layer and for its indexer. They build on the decode
# GEMM and MoE kernels, so those are on too.
import ../nix/switch-on.nix "fused-decode" [ "fused-decode" "decode-gemm" "decode-moe" ] (final: prev:
  if builtins.elem "fused-decode" prev.features then null
  else "its port lacks those kernels")
