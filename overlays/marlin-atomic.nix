# Control, with atomic adds in Marlin's first expert GEMM. Results vary from run to run.
import ../nix/switch-on.nix "marlin-atomic" [ "marlin-atomic" ] (final: prev:
  if prev.serve.args.moe-backend or null == "marlin" then null
  else "it does not use Marlin")
