# The port, with none of kiln's kernels switched on. Every arm but stock is applied over this one.
final: prev: {
  features = prev.features ++ final.target.features ++ final.target.port.features ++ final.target.tuned.features;
  patches = prev.patches ++ final.target.patches ++ final.target.port.patches;
  kernels = prev.kernels ++ final.target.port.kernels;
  # FlashInfer's sampler keeps every token that ties at the edge of top-p or top-k. vLLM's own is exact.
  serve = prev.serve // { env = { VLLM_USE_FLASHINFER_SAMPLER = "0"; } // prev.serve.env; };
  precompile = prev.precompile // {
    lists = prev.precompile.lists ++ final.target.kernelLists;
  };
}
