# Upstream vLLM with the production profile: the baseline for what the port changes.
final: prev: {
  # Only that without which it cannot start.
  features = prev.features ++ final.target.features;
  patches = prev.patches ++ final.target.patches;
}
