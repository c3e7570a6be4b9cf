# The kernels of `precompile.lists`, which Triton, CuTeDSL and DeepGEMM would otherwise compile at start-up.
final:
let
  inherit (import ./util.nix) optional pick;
  inherit (import ./spelling.nix) filled;
  inherit (final) layer pins run;
  inherit (filled "precompile" { lists = [ ]; patched = false; partial = false; } final.precompile) lists patched partial;
  site = root: "${root}/${final.sitePackages}";

  compiling = (import ./imports.nix ../src).closure [ "kiln_vllm.jit.compiling" ];
  vllm = builtins.filter (each: each.name == "layer-vllm") final.baseLayers;
  patchedTree = layer.unpack "patched-vllm" (vllm ++ final.patchLayers);

  # From upstream's files unless the arm asks, so that a patch edit compiles nothing.
  compiled = assert partial || builtins.all fits (builtins.filter (list: builtins.elem list lists) final.target.kernelLists); run {
    name = "precompiled-kernels";
    program = "kiln.build.nvcc.precompile";
    spec = {
      inherit lists partial;
      emulator = [ ]; # the start of a command, through which `kiln reproduce` shows the compilers another CPU
      inherit (final.target.gpu) capability;
      inherit (final.gpu) toolchain;
      root = final.baseTree;
      vllm = "${site (if patched then patchedTree else final.baseTree)}/vllm";
      compilers = pick "precompilers" ../src (compiling ++ (if patched then final.runtime.files else [ ]));
      patchelf = (pins.find "build" "conda" "patchelf").path;
      driverStub = (pins.find "build" "conda" "cuda-driver-dev_linux-64").path;
    };
  };

  patchedSources = run {
    name = "precompiled-sources";
    program = "kiln.build.builders.precompiled_sources";
    spec = { sources = "${compiled}/sources.json"; layers = final.patchLayers; };
  };

  # Another vLLM has kernels that a target's list lacks, and they would compile inside requests.
  fits = list:
    let
      made = (builtins.fromJSON (builtins.readFile list)).versions;
      others = builtins.filter (name: (pins.find "wheels" "wheel" name).version != made.${name}) (builtins.attrNames made);
    in
    others == [ ] || throw ("${baseNameOf list} was made with another ${builtins.head others}; `./kiln upgrade --kernels` makes it again. "
      + "In a flake of your own, set `precompile = prev.precompile // { partial = true; };` (docs/operate/start-up.md)");
in
{
  inherit compiled;
  files = if lists == [ ] then { } else { "usr/share/kiln/precompiled.zip" = "${compiled}/kernels.zip"; };
  reports = optional (lists != [ ]) patchedSources;
}
