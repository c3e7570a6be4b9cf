# Control, with the MTP layer's BF16 experts quantized to NVFP4 as they load. Only the drafts change.
import ../nix/switch-on.nix "draft-nvfp4" [ "draft-nvfp4" ] (final: prev:
  if prev.serve.args ? speculative-config && prev.serve.args.moe-backend or null == "marlin" then null
  else "it needs a draft model, and Marlin")
