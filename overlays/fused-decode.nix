# Control, with kiln's kernels for the small steps of a decode layer and for its indexer. They build on the decode
# GEMM and MoE kernels, so those are on too.
final: prev: {
  serve =
    if builtins.elem ../kernels/fused prev.kernels then prev.serve // {
      env = prev.serve.env // {
        KILN_FUSED_DECODE = "1";
        VLLM_GLM52_SM90_FUSED_A_GEMM = "1";
        VLLM_GLM52_SM90_FUSED_MOE = "1";
      };
    }
    else throw "the arm fused-decode does not suit the target ${final.target.name}: its port lacks those kernels";
}
