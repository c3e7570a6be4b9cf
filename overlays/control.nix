# The port, with none of kiln's kernels switched on. Every arm but stock is applied over this one.
final: prev: {
  features = prev.features ++ final.target.features ++ final.target.port.features ++ final.target.tuned.features;
  patches = prev.patches ++ final.target.patches ++ final.target.port.patches;
  kernels = prev.kernels ++ final.target.port.kernels;
  precompile = prev.precompile // {
    lists = prev.precompile.lists ++ final.target.kernelLists;
  };
}
