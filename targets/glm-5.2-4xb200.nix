# GLM-5.2 in NVFP4 on four B200s: upstream's Blackwell kernels, with breakable CUDA graphs.
targets:
let
  base = targets."glm-5.2-4xh200";
in
{
  inherit (base) model flashinferModules;
  gpu = { name = "B200"; capability = 100; memoryMiB = 183359; };

  serve.args = base.serve.args // {
    # Hopper's choices do not run on SM100, or are not its fastest.
    attention-backend = null;
    moe-backend = null;
    # With no graph mode given, vLLM captures decode steps whole and breaks the others at attention.
    compilation-config = removeAttrs base.serve.args.compilation-config [ "cudagraph_mode" ] // {
      use_breakable_cudagraph = true;
    };
  };
  serve.env = { inherit (base.serve.env) VLLM_FLASHINFER_ALLREDUCE_BACKEND; };

  port = { inherit (targets."glm-5.2-fp8-8xh200".port) features; };

  log = {
    "--tensor-parallel-size=4 VLLM_FLASHINFER_ALLREDUCE_BACKEND=trtllm" =
      "Initialized FlashInfer Allreduce norm fusion workspace with backend=trtllm";
    "arm=attention-fp8" = "FP8ScaledMMLinearKernel";
    "--enable-batch-sharded-sampling" = "Batch-sharded sampling enabled";
  };

  unsuited = {
    draft-nvfp4 = "it does not use Marlin";
    marlin-atomic = "it does not use Marlin";
    fused-decode = "its kernels are for an H100 or H200";
    sparse-decode = "its kernel is for an H100 or H200";
    upstream = "its flags are for an H100 or H200";
  };
}
