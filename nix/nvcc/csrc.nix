# What an arm's patches change under csrc/, compiled. docs/build/fork.md explains how it comes to run.
# Which units to compile is known only once `plan` is built, so evaluating such an arm builds it.
{ capability, tools }:
final:
let
  inherit (final) marlin patches pins run;
  inherit (import ../util.nix) mapAttrs' splitString;
  inherit (import ./flags.nix) linkOperators;
  step = name: spec: run { name = "csrc-${name}"; program = "kiln.build.nvcc.csrc.${name}"; inherit spec; };
  version = set: kind: name: (pins.find set kind name).version;

  # A copy named by its contents, so that what reads it is not built again until those change.
  settled = path: builtins.path { name = "csrc"; inherit path; };

  upstream = step "upstream" {
    sdist = (pins.find "wheels" "sdist" "vllm").path;
    wheel = (pins.find "wheels" "wheel" "vllm").path;
  };
  applied = step "changes" { inherit upstream; patches = map (import ../named-patch.nix) patches; };
  changes = settled applied;

  configured = changes: step "configure" {
    inherit capability changes upstream;
    inherit (pins) seed;
    inherit (tools) jinja;
    marlinTypes = marlin.types;
    script = ./csrc.cmake;
    cmake = run {
      name = "cmake";
      program = "kiln.build.nvcc.unpack";
      withLibraries = false;
      spec = { wheels = [ (pins.find "csrc" "wheel" "cmake").path ]; prefixes = [ "cmake/data/bin/cmake" "cmake/data/share/" ]; };
    };
    cuda = version "wheels" "wheel" "nvidia-cuda-nvcc";
    gcc = version "system" "conda" "gcc_impl_linux-64";
    python = version "system" "conda" "python";
    torch = version "wheels" "wheel" "torch";
  };

  planned = step "plan" {
    inherit changes upstream;
    skip = final.csrcSkip;
    old = configured null;
    new = configured changes;
    marlin = if marlin.types == [ ] then [ ] else import ./marlin-units.nix marlin.types;
  };
  plan = builtins.fromJSON (builtins.readFile "${planned}/plan.json");
  sourcesOf = unit: settled "${planned}/${unit.folder}";

  extra = step "headers" {
    python = (pins.find "system" "conda" "python").path;
    driver = (pins.find "build" "conda" "cuda-driver-dev_linux-64").path;
  };

  # Upstream's build type without its debugging information. A unit's other flags come from CMakeLists.txt.
  common = [
    "-O2" "-DNDEBUG" "-DPy_LIMITED_API=0x03000000" "-Xcompiler=-fPIC" "-Isrc" "-Itorch/torch/include" "-Iextra/python"
  ] ++ map (folder: "-isystem=wheels/${folder}") [
    "nvidia/cu13/include" "flashinfer/data/cutlass/include" "flashinfer/data/cutlass/tools/util/include"
  ] ++ final.csrcFlags;

  compile = unit: tools.compile {
    source = "src/${unit.source}";
    flags = unit.flags ++ common;
    inputs = {
      inherit extra;
      inherit (tools) torch;
      src = sourcesOf unit;
      wheels = tools.unpack "csrc-wheel-headers" [ "flashinfer-python" "nvidia-cublas" "nvidia-curand" ]
        [ "flashinfer/data/cutlass/" "nvidia/cu13/include/" ];
    };
  };

  # The library needs upstream's, so the loader runs upstream's registrations first and then these, which win.
  # It is linked against an empty stand-in, so that no call can be left to upstream's code.
  library = name: own:
    let units = map compile own.units;
    in step "link_check" {
      inherit name units upstream;
      inherit (tools) toolchain;
      plan = planned;
      library = tools.link {
        inherit units;
        name = "csrc${name}.so";
        flags = linkOperators ++ [ "-Wl,-rpath,$ORIGIN" "-Wl,--no-as-needed" "upstream.so" "-Wl,--as-needed" ]
          ++ [ "extra/libcuda.so" "cublas/nvidia/cu13/lib/libcublas.so.13" ];
        inputs = {
          inherit extra;
          torch = tools.torchLibraries;
          cublas = tools.unpack "cublas-library" [ "nvidia-cublas" ] [ "nvidia/cu13/lib/libcublas.so.13" ];
          "upstream.so" = tools.link { name = "stand-in.so"; units = [ ]; flags = [ "-lm" "-Wl,-soname,${name}.abi3.so" ]; };
        };
      };
    };

  # Python tries this ending before the wheel's `.abi3.so`.
  python = splitString "\\." (version "system" "conda" "python");
  ending = "cpython-${builtins.elemAt python 0}${builtins.elemAt python 1}-x86_64-linux-gnu.so";
in
if !final.compileCsrc then
  { planners = [ ]; flags = { }; reports = [ ]; libraries = { }; marlinSources = { }; }
else {
  # Every pinned file that evaluation needs is an input of these, which evaluate without building.
  planners = [ applied (configured null) ];

  flags.nvcc-csrc = common;
  reports = [ "${planned}/report" ];
  libraries = mapAttrs' (name: own: { name = "vllm/${name}.${ending}"; value = library name own; }) plan.libraries;
  marlinSources = builtins.listToAttrs (map (unit: { name = unit.source; value = sourcesOf unit; }) plan.marlin);
}
