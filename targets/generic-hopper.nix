# Any model that vLLM serves, on H100s or H200s, with vLLM's own defaults.
{
  model = "any model";
  gpu = { name = "H100 or H200"; capability = 90; };

  # Quantized models load their weights through Marlin, which upstream ships for Hopper only as PTX.
  marlinTypes = [ "bfloat16_fe2m1f" ];
  flashinferModules = [ "sampling" "trtllm_comm" ];
  features = [ "marlin-sm90" "offline-experts" ];
  port.features = [
    "api-key"
    "block-hash-cache"
    "chosen-logprobs"
    "engine-health"
    "exact-router"
    "plain-text"
    "refuse-while-stopping"
    "request-bodies"
    "request-errors"
    "responses-items"
    "standby"
    "stop-after-thinking"
    "token-cache"
  ];

  log."marlin-moe-sm90 --moe-backend=marlin" = "Using Marlin compiled for sm_90";

  unsuited = {
    attention-fp8 = "that arm names GLM-5.2's layers";
    block-verification = "it has no draft model";
    draft-nvfp4 = "it has no draft model";
    draft-used-rows = "it has no draft model";
    marlin-atomic = "it leaves the experts' backend to vLLM";
    prompt-graphs = "vLLM's defaults have graphs for prompts already";
    sharded-sampling = "it runs on one GPU; give the server --enable-batch-sharded-sampling with -tp";
    upstream = "stock has vLLM's own defaults already";
  };
}
