# Control, with vLLM's own host cache of 128 GiB, which needs 144 GiB of /dev/shm. Default sizes one itself.
final: prev: {
  serve = prev.serve // {
    # In GiB. It holds what the GPUs hold too, so it helps only as far as it is the larger.
    args = prev.serve.args // { kv-offloading-size = 128; };
  };
  log = prev.log // { "--kv-offloading-size" = "Creating v1 connector with name: \\w*Offload\\w*Connector"; };
}
