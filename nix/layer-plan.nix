# Which wheels share a layer: those that change together. A wheel goes to the first layer with a pattern
# that matches its whole name, or else to `rest`. docs/develop/design.md gives the reasons for the cuts.
wheels:
let
  rest = { name = "python-packages"; patterns = [ ]; };
  plan = [
    { name = "cuda-blas"; patterns = [ "nvidia-cublas.*" ]; }
    { name = "cuda-math"; patterns = [ "nvidia-cu(fft|rand|solver|sparse)(-cu[0-9]+)?" ]; }
    { name = "cuda-toolkit"; patterns = [ "cuda-toolkit" "nvidia-(cuda-.*|cufile.*|nvtx.*|nvvm)" ]; }
    { name = "cuda-jitlink"; patterns = [ "nvidia-nvjitlink.*" ]; }
    { name = "cudnn"; patterns = [ "nvidia-cudnn-cu[0-9]+" ]; }
    { name = "cusparselt"; patterns = [ "nvidia-cusparselt.*" ]; }
    { name = "nccl"; patterns = [ "nvidia-(nccl|nvshmem).*" ]; }
    { name = "torch"; patterns = [ "torch" ]; }
    { name = "triton"; patterns = [ "triton" ]; }
    { name = "numeric"; patterns = [ "llvmlite|mpmath|networkx|numba|numpy|sympy|z3-solver" ]; }
    { name = "media"; patterns = [ "opencv-.*|pillow|pynvvideocodec|torch(audio|codec|vision)" ]; }
    { name = "cutlass"; patterns = [ "nvidia-cutlass-.*" ]; }
    { name = "kernel-libraries"; patterns = [ "cuda-.*|nccl.*|nvidia-.*|tilelang|tokenspeed-.*|.*-kernels" ]; }
    { name = "flashinfer"; patterns = [ "flashinfer-.*" ]; }
    { name = "transformers"; patterns = [ "tokenizers|transformers" ]; }
    rest
    { name = "vllm"; patterns = [ "vllm" ]; }
  ];

  fits = wheel: layer: builtins.any (pattern: builtins.match pattern wheel.name != null) layer.patterns;
  byLayer = builtins.groupBy (wheel: (builtins.head (builtins.filter (fits wheel) plan ++ [ rest ])).name) wheels;
in
map (layer: { inherit (layer) name; wheels = byLayer.${layer.name}; })
  (builtins.filter (layer: byLayer ? ${layer.name}) plan)
