# Control, with the draft's first pass computing experts for one row of each request.
import ../nix/switch-on.nix "draft-used-rows" [ "draft-used-rows" ] (final: prev:
  if prev.serve.args ? speculative-config then null
  else "it has no draft model")
