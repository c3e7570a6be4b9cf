# Control, with kiln's sparse attention kernel for decode steps and prompts. Needs an H100 or H200.
import ../nix/switch-on.nix "sparse-decode" [ "sparse-decode" ] (final: prev:
  if final.target.gpu.capability == 90 then null
  else "its kernel is for an H100 or H200")
