# The parts of Marlin that upstream's wheel holds only as PTX for Hopper, compiled from the sdist.
{ pins, run, tools }:
# `patched` holds the sources of those units that an arm's patches change.
patched:
{ types, flags }:
let
  inputs = {
    inherit (tools) torch;
    cublas = tools.unpack "cublas-headers" [ "nvidia-cublas" ] [ "nvidia/cu13/include/" ];
    src = run {
      name = "marlin-sources";
      program = "kiln.build.nvcc.marlin_sources";
      withLibraries = false;
      spec = {
        inherit types;
        sdist = pins.marlinSource.path;
        inherit (tools) jinja;
      };
    };
  };

  compile = source: tools.compile {
    inherit flags;
    inputs = inputs // { src = patched.${source} or inputs.src; };
    source = "src/${source}";
  };
in
tools.linkOperators "marlin-sm90.so" (map compile (import ./marlin-units.nix types))
