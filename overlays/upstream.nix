# Upstream vLLM at its best, with no patch of kiln's: the baseline for every headline. It needs 144 GiB of /dev/shm.
final: prev: {
  startsFrom = "stock";
  # The flags below avoid the two faults that stock is patched for.
  features = [ ];
  marlin = prev.marlin // { types = [ ]; };
  serve = prev.serve // {
    args = prev.serve.args // {
      moe-backend = "humming";
      # vLLM's own choice for the draft's BF16 experts downloads files as it loads.
      speculative-config = prev.serve.args.speculative-config // { moe_backend = "triton"; };
      compilation-config = prev.serve.args.compilation-config // final.target.tuned.args.compilation-config;
      kv-offloading-size = 128;
      # As in default, which spares the engine most of its accounts for each turn.
      kv-transfer-config.kv_connector_extra_config.blocks_per_chunk = 4;
    };
    # vLLM takes its Rust front end wherever that can serve the flags, and logs which it took.
    env = prev.serve.env // { VLLM_USE_RUST_FRONTEND = "auto"; };
  };
}
