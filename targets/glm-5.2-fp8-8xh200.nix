# GLM-5.2 as its makers publish it, with FP8 block weights and 256 experts, on eight H200s.
targets:
let
  base = targets."glm-5.2-4xh200";
in
{
  model = "GLM-5.2 FP8";
  inherit (base) gpu flashinferModules;

  serve = base.serve // {
    args = base.serve.args // {
      tensor-parallel-size = 8;
      # vLLM chooses Triton for block FP8 on Hopper.
      moe-backend = null;
    };
  };

  features = [ "offline-experts" ];

  # kiln's kernels are for NVFP4 experts and for the shapes of four ranks, so this has none.
  # It has every other feature of that target's port, except those that need its kernel list or four ranks.
  port.features = builtins.filter
    (name: !builtins.elem name [ "allreduce-fusion" "fast-start" ])
    base.port.features;

  log = {
    "--tensor-parallel-size=8 VLLM_FLASHINFER_ALLREDUCE_BACKEND=trtllm" =
      "Initialized FlashInfer Allreduce norm fusion workspace with backend=trtllm";
    "--enable-batch-sharded-sampling" = "Batch-sharded sampling enabled";
  };

  unsuited = {
    attention-fp8 = "its attention is in FP8 already";
    draft-nvfp4 = "it does not use Marlin";
    marlin-atomic = "it does not use Marlin";
    upstream = "its flags are for NVFP4 experts";
  };
}
