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
    VLLM_DISABLED_KERNELS = "FlashInferFp8DeepGemmDynamicBlockLinearKernel,DeepGemmFp8BlockLinearKernel";
  };

  marlinTypes = [ "bfloat16_fe2m1f" ];
  flashinferModules = [ "sampling" "trtllm_comm" ];
  # What is compiled with the image, and not at start-up. docs/operate/start-up.md says how to make it again.
  kernelLists = [ ./glm-5.2-4xh200.kernels.json ];

  # Upstream cannot start without these, so stock has them too.
  features = [ "marlin-sm90" "offline-experts" ];

  # What control adds.
  port.features = [
    "allreduce-fusion"
    "api-key"
    "block-hash-cache"
    "checkpoints"
    "chosen-logprobs"
    "engine-health"
    "exact-router"
    "expert-tiles"
    "fast-start"
    "glm-template"
    "glm4-local-argmax"
    "host-cache"
    "plain-text"
    "pruned-experts"
    "refuse-while-stopping"
    "request-bodies"
    "request-errors"
    "responses-items"
    "sharded-sampling"
    "standby"
    "stop-after-thinking"
    "thinking-budget"
    "token-cache"
    "tool-calls"
    "unsplit-attention"
  ];

  # What default switches on. Each has won a measurement. Control holds them too, so the two share all their code.
  tuned.features = [
    "decode-gemm"
    "decode-moe"
    "draft-used-rows"
    "fast-load"
    "fused-decode"
    "graph-attention"
    "graph-steps"
    "prefill-moe"
    "sparse-decode"
  ];
  # Ten agents' histories overflow the GPUs. The entry point sizes the host cache, and says what it chose.
  tuned.env = { KILN_HOST_CACHE = "1"; KILN_HISTORY_STORE = "1"; };
  tuned.args.compilation-config = {
    # A step that holds a short prompt replays graphs too, all but its indexers. Wider ones would cost context.
    cudagraph_mode = "FULL_AND_PIECEWISE";
    prefill_cudagraph_capture_token_sizes = [ 128 192 256 320 384 512 640 768 1008 ];
  };

  # The line that vLLM must log when an arm has all the patches, flags and variables that a key names.
  log = {
    "marlin-moe-sm90 --moe-backend=marlin" = "Using Marlin compiled for sm_90";
    "--tensor-parallel-size=4 VLLM_FLASHINFER_ALLREDUCE_BACKEND=trtllm" =
      "Initialized FlashInfer Allreduce norm fusion workspace with backend=trtllm";
    "arm=attention-fp8" = "FP8ScaledMMLinearKernel";
    "--enable-batch-sharded-sampling" = "Batch-sharded sampling enabled";
  };
}
