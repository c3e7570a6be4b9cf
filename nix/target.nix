# A target's file, checked and with its defaults filled in. docs/build/targets.md describes each attribute.
name: given:
let
  fill = path: (import ./spelling.nix).filled "the target ${name}${path}";

  top = fill "" {
    inherit name;
    model = null;
    gpu = null;
    serve = { };
    marlinTypes = [ ];
    flashinferModules = [ ];
    kernelLists = [ ];
    features = [ ];
    patches = [ ];
    port = { };
    tuned = { };
    log = { };
    unsuited = { };
  } given;

  gpu = fill "'s gpu" { name = null; capability = null; memoryMiB = 0; } top.gpu;
  profile = { args = { }; env = { }; };
in
if !builtins.isInt gpu.capability || gpu.capability < 75 then
  throw "the target ${name}'s gpu.capability must be a whole number such as 90, for compute capability 9.0"
else
  top // {
    inherit gpu name;
    serve = fill "'s serve" profile top.serve;
    port = fill "'s port" { features = [ ]; patches = [ ]; kernels = [ ]; } top.port;
    tuned = fill "'s tuned" (profile // { features = [ ]; }) top.tuned;
  }
