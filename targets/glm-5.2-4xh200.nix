# GLM-5.2 in NVFP4 on four H200s, with kiln's Hopper kernels.
{
  model = "GLM-5.2";
  gpu = { name = "H200"; capability = 90; memoryMiB = 143771; };

  # Every arm starts from this profile, stock too.
  serve.args = {
    tensor-parallel-size = 4;
    max-model-len = 196608;
    block-size = 64;
    max-num-seqs = 64;
    # A prefill chunk of 8,192 tokens, plus 3 draft tokens for each of 64 requests.
    max-num-batched-tokens = 8384;
    async-scheduling = true;
    enable-chunked-prefill = true;
    enable-prefix-caching = true;

    attention-backend = "FLASH_ATTN_MLA_SPARSE";
    # "auto" would adopt a checkpoint's FP8 setting, which this attention backend rejects.
    kv-cache-dtype = "bfloat16";
    # On SM90 vLLM would choose Humming for NVFP4.
    moe-backend = "marlin";

    speculative-config = {
      method = "mtp";
      num_speculative_tokens = 3;
      use_local_argmax_reduction = true;
    };
    compilation-config = {
      mode = 0;
      cudagraph_mode = "FULL_DECODE_ONLY";
      # A request is 4 tokens a step. The default sizes would pad 3, 5, 7 and 9 requests.
      decode_cudagraph_capture_request_sizes = [ 1 2 3 4 5 6 7 8 9 10 12 14 16 20 24 28 32 40 48 56 64 ];
    };

    reasoning-parser = "glm45";
    tool-call-parser = "glm47";
    enable-auto-tool-choice = true;
  };

  serve.env = {
    VLLM_FLASHINFER_ALLREDUCE_BACKEND = "trtllm";
    # Block-FP8 linear layers then run the wheel's CUTLASS code, and not what nvcc takes minutes to make at start-up.
    VLLM_DISABLED_KERNELS = "FlashInferFp8DeepGEMMDynamicBlockScaledKernel,DeepGemmFp8BlockScaledMMKernel";
  };

  marlinTypes = [ "bfloat16_fe2m1f" ];
  flashinferModules = [ "sampling" "trtllm_comm" ];
  # What is compiled with the image, and not at start-up. docs/start-up.md says how to make it again.
  kernelLists = [ ./glm-5.2-4xh200.kernels.json ];

  # Upstream cannot start without these, so stock has them too.
  patches = [ ../patches/marlin-moe-sm90.patch ../patches/unquantized-moe-offline.patch ];

  # What control adds.
  port = {
    patches = [
      ../patches/allreduce-fusion-ceiling.patch
      ../patches/default-thinking-budget.patch
      ../patches/fast-start.patch
      ../patches/glm-tool-call-recovery.patch
      ../patches/glm4-mtp-local-argmax.patch
      ../patches/pruned-expert-count.patch
      ../patches/refuse-while-stopping.patch
      ../patches/sparse-attention-unsplit.patch
      # From here on each needs a switch, except glm-published-checkpoints and bf16-expert-tiles.
      ../patches/graph-attention.patch
      ../patches/marlin-moe-atomic-add.patch
      ../patches/glm-sharded-sampling.patch
      ../patches/sm90-decode-gemm.patch
      ../patches/sm90-decode-moe.patch
      ../patches/glm-published-checkpoints.patch
      ../patches/bf16-expert-tiles.patch
      ../patches/draft-used-rows.patch
      ../patches/fast-load.patch
      ../patches/fused-decode.patch
      ../patches/sparse-decode.patch
      ../patches/graph-steps.patch
      ../patches/air-top-p.patch
    ];
    # Shipped but unused in control, so that it shares every layer of code with default.
    kernels = [ ../kernels/gemm ../kernels/moe ../kernels/attention ../kernels/fused ];
  };

  # What default adds. Each change has won a measurement.
  tuned.args.compilation-config = {
    # A step that holds a short prompt replays graphs too, all but its indexers. Wider ones would cost context.
    cudagraph_mode = "FULL_AND_PIECEWISE";
    prefill_cudagraph_capture_token_sizes = [ 128 192 256 320 384 512 640 768 1008 ];
  };
  tuned.env = {
    KILN_AIR_TOP_P = "1";
    KILN_DRAFT_USED_ROWS = "1";
    KILN_FAST_LOAD = "1";
    KILN_FUSED_DECODE = "1";
    KILN_GRAPH_ATTENTION = "1";
    KILN_GRAPH_STEPS = "1";
    KILN_SPARSE_DECODE = "1";
    VLLM_GLM52_SM90_FUSED_A_GEMM = "1";
    VLLM_GLM52_SM90_FUSED_MOE = "1";
    VLLM_GLM52_SM90_PREFILL_MOE = "1";
  };

  # The line that vLLM must log when an arm has all the patches, flags and variables that a key names.
  log = {
    "marlin-moe-sm90 --moe-backend=marlin" = "Using Marlin compiled for sm_90";
    "VLLM_MARLIN_USE_ATOMIC_ADD=1" = "Using atomic add in Marlin MoE";
    "VLLM_GLM52_SM90_FUSED_A_GEMM=1" = "SM90 decode GEMM in use";
    "VLLM_GLM52_SM90_FUSED_MOE=1" = "Using kiln's SM90 NVFP4 MoE kernel";
    "VLLM_GLM52_SM90_PREFILL_MOE=1" = "Using kiln's SM90 NVFP4 prefill MoE kernel";
    "KILN_DRAFT_USED_ROWS=1 --speculative-config" = "The draft's first pass computes experts only for the rows";
    "KILN_FUSED_DECODE=1" = "Using kiln's fused decode kernels";
    "KILN_SPARSE_DECODE=1 --attention-backend=FLASH_ATTN_MLA_SPARSE" = "Using kiln's SM90 sparse attention kernel";
    "--tensor-parallel-size=4 VLLM_FLASHINFER_ALLREDUCE_BACKEND=trtllm" =
      "Initialized FlashInfer Allreduce norm fusion workspace with backend=trtllm";
    "arm=attention-fp8" = "FP8ScaledMMLinearKernel";
    "--enable-batch-sharded-sampling" = "Batch-sharded sampling enabled";
  };
}
