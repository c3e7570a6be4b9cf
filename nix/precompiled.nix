# The kernels of `precompile.lists`, which Triton, CuTeDSL and DeepGEMM would otherwise compile at start-up.
final:
let
  inherit (import ./util.nix) optional pick;
  inherit (import ./spelling.nix) only;
  inherit (final) layer pins run;
  inherit ({ lists = [ ]; patched = false; } // only "precompile" [ "lists" "patched" ] final.precompile) lists patched;
  site = root: "${root}/${final.sitePackages}";

  compiling = (import ./imports.nix ../src).closure [ "kiln_vllm.jit.compiling" ];
  vllm = builtins.filter (each: each.name == "layer-vllm") final.baseLayers;
  patchedTree = layer.unpack "patched-vllm" (vllm ++ final.patchLayers);

  # From upstream's files unless the arm asks, so that a patch edit compiles nothing.
  compiled = run {
    name = "precompiled-kernels";
    program = "kiln.build.nvcc.precompile";
    spec = {
      inherit lists;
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

  # A list that a target brings must not stop the build of another vLLM, whose kernels may take other arguments.
  fits = list:
    let
      made = (builtins.fromJSON (builtins.readFile list)).versions;
      differs = name: let pin = pins.find "wheels" "wheel" name; in pin.version != made.${name} || pin.local or false;
      others = builtins.filter differs (builtins.attrNames made);
    in
    others == [ ] || builtins.trace
      "warning: ${baseNameOf list} was made with another ${builtins.head others}, so its kernels will compile at start-up (docs/start-up.md)"
      false;
in
{
  inherit compiled fits;
  files = if lists == [ ] then { } else { "usr/share/kiln/precompiled.zip" = "${compiled}/kernels.zip"; };
  reports = optional (lists != [ ]) patchedSources;
}
