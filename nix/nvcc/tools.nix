# nvcc as derivations. Each source file is one, and depends on its sources, flags and compiler alone.
{ pins, run }:
let
  wheel = name: (pins.find "wheels" "wheel" name).path;
  conda = name: (pins.find "system" "conda" name).path;
  runBare = derivation: run (derivation // { withLibraries = false; });
in
rec {
  # The image's own compilers, less all that compiling does not need.
  toolchain = run {
    name = "compilers";
    program = "kiln.build.nvcc.toolchain";
    spec.packages = map conda [
      "bash" "binutils_impl_linux-64" "gcc_impl_linux-64" "gxx_impl_linux-64"
      "kernel-headers_linux-64" "ld_impl_linux-64" "libgcc" "libgcc-devel_linux-64" "libstdcxx"
      "libstdcxx-devel_linux-64" "libzlib" "ncurses" "readline" "sysroot_linux-64" "zstd"
    ];
    spec.wheels = map wheel [
      "nvidia-cuda-cccl" "nvidia-cuda-crt" "nvidia-cuda-nvcc" "nvidia-cuda-runtime" "nvidia-nvvm"
    ];
  };

  # The files of some wheels whose paths start with one of `prefixes`.
  unpack = name: wheels: prefixes: runBare {
    inherit name;
    program = "kiln.build.nvcc.unpack";
    spec = { inherit prefixes; wheels = map wheel wheels; };
  };

  # `inputs` names folders, and `source` and `flags` refer to them by those names.
  compile = { inputs, source, flags, prefix ? "" }: runBare {
    name = "${prefix}${baseNameOf source}.o";
    program = "kiln.build.nvcc.compile";
    spec = { inherit flags inputs source toolchain; };
  };

  link = { name, units, flags, inputs ? { } }: runBare {
    inherit name;
    program = "kiln.build.nvcc.link";
    spec = { inherit flags inputs toolchain units; };
  };

  torch = unpack "torch-headers" [ "torch" ] [ "torch/include/" ];
  torchLibraries = unpack "torch-libraries" [ "torch" ] [ "torch/lib/libtorch_cpu.so" "torch/lib/libtorch_cuda.so" ];
  jinja = unpack "jinja" [ "jinja2" "markupsafe" ] [ "jinja2/" "markupsafe/" ];

  # A library of operators on torch's stable ABI.
  linkOperators = name: units: link {
    inherit name units;
    flags = (import ./flags.nix).linkOperators;
    inputs.torch = torchLibraries;
  };
}
