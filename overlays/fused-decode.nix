# Control, with kiln's kernels for the small steps of a decode layer and for its indexer. They build on the decode
# GEMM and MoE kernels, so those are on too. Needs an H100 or H200.
final: prev:
let
  inherit (final.target) gpu name;
in
{
  kernels =
    if gpu.capability == 90 && builtins.elem ../kernels/moe prev.kernels then prev.kernels ++ [ ../kernels/fused ]
    else throw "the arm fused-decode does not suit the target ${name}: it builds on kiln's GEMM and MoE kernels for an H100 or H200";
  patches = prev.patches ++ [ ../patches/fused-decode.patch ];
  serve = prev.serve // {
    env = prev.serve.env // {
      KILN_FUSED_DECODE = "1";
      VLLM_GLM52_SM90_FUSED_A_GEMM = "1";
      VLLM_GLM52_SM90_FUSED_MOE = "1";
    };
  };
  log = prev.log // { "KILN_FUSED_DECODE=1" = "Using kiln's fused decode kernels"; };
}
