# Everything that makes one image. An overlay can replace any attribute, and the rest follow.
{ name, source, target }:
final:
let
  inherit (import ./util.nix) optional unique;
  inherit (final) layer pins run;
  inherit (import ./spelling.nix) only;
  inherit (final.target) gpu marlinTypes;
  flags = import ./nvcc/flags.nix;
  serve = only "serve" [ "args" "env" ] final.serve;
  patched = layer.fromPatches final;
  wheels = pins.ofKind "wheel" pins.sets.wheels;
in
{
  # What arms change.
  arm = name;
  startsFrom = "control";
  features = [ ];
  patches = unique (builtins.concatMap (feature: feature.patches) final.resolvedFeatures);
  serve = final.target.serve // {
    # Seconds in which requests may finish after SIGTERM. src/kiln/formats/stopping.py allows for it.
    args = { shutdown-timeout = 100; } // final.target.serve.args;
  };
  pluginFlags = [ ];
  # With no types, kiln compiles no Marlin.
  marlin = { types = marlinTypes; flags = flags.marlin; };
  kernels = unique (builtins.concatMap (feature: feature.kernels) final.resolvedFeatures);
  kernelFlags = flags.kernels gpu.capability;
  inherit (final.target) flashinferModules log;
  extraLayers = [ ];
  compileCsrc = false;
  csrcFlags = [ ];
  csrcSkip = [ ];
  precompile = { lists = [ ]; patched = false; };

  inherit target;
  resolvedFeatures = (import ./features.nix).resolve final.features;
  pins = import ./pins.nix;
  run = import ./run.nix { inherit pins; };
  layer = import ./layers.nix { inherit pins run; };

  # Refers to every pinned file, so that one garbage-collector root keeps them all.
  inputs = run {
    name = "kiln-inputs";
    program = "kiln.build.builders.inputs";
    spec = { inherit (pins) seed sets; };
    withLibraries = false;
  };

  system = run {
    name = "system";
    program = "kiln.build.builders.system";
    spec.packages = pins.sets.system;
  };

  # Upstream's files, the same in every arm.
  baseLayers = [
    (layer.fromTrees {
      name = "system";
      trees."" = "${final.system}/root";
      packages = "${final.system}/packages.json";
      writable = [ "cache" "run/lock" "tmp" "var/tmp" ];
    })
  ] ++ map layer.fromWheels (import ./layer-plan.nix wheels);

  # A layer of notices and of metadata for scanners, with the SBOM's list of what the base layers hold.
  inventory = run {
    name = "layer-inventory";
    program = "kiln.build.builders.inventory.derivation";
    spec = {
      inherit wheels;
      layers = final.baseLayers;
      system = "${final.system}/root";
      conda = pins.sets.system;
      stub = pins.find "build" "conda" "cuda-driver-dev_linux-64";
    };
  };

  # The base layers as one folder, for tests and for precompiling.
  baseTree = layer.unpack "base-tree" final.baseLayers;
  sitePackages =
    let python = builtins.head (builtins.match "([0-9]+\\.[0-9]+).*" (pins.find "system" "conda" "python").version);
    in "usr/lib/python${python}/site-packages";

  patchLayers = if final.patches == [ ] then [ ] else [ patched "${patched}/api" ];
  precompiled = import ./precompiled.nix final;
  gpu = import ./nvcc final;
  runtime = import ./runtime.nix final;

  topLayers = final.gpu.layers ++ final.runtime.layers ++ final.extraLayers ++ final.patchLayers;

  # Each report is a folder. Its record.json is merged into the image's, and its other files lie beside that.
  reports = [
    (run {
      name = "base-report";
      program = "kiln.build.builders.base_report";
      spec = {
        layers = final.baseLayers;
        sourceCommit = (pins.find "wheels" "sdist" "vllm").commit or null;
        vllm = (pins.find "wheels" "wheel" "vllm").path;
      };
    })
    final.gpu.report
    final.runtime.report
  ] ++ final.gpu.csrc.reports ++ final.precompiled.reports ++ optional (final.extraLayers != [ ])
    (layer.overwrites (final.baseLayers ++ final.gpu.layers ++ final.runtime.layers) final.extraLayers);

  profile = {
    args = import ./serve-args.nix serve.args;
    env = builtins.mapAttrs
      (variable: value: if builtins.isString value then value else throw "serve.env.${variable} must be a string")
      serve.env;
  };

  image = run {
    name = "kiln-image-${final.arm}";
    program = "kiln.build.builders.image";
    spec = {
      inherit (final) arm inventory pluginFlags profile reports;
      inherit source;
      target = {
        inherit (final.target) name model;
        inherit (final) log;
        inherit (gpu) capability;
        gpu = gpu.name;
        memory = if gpu.memoryMiB == 0 then null else gpu.memoryMiB * 1024 * 1024;
      };
      features = map (feature: feature.manifest) final.resolvedFeatures;
      marlinTypes = final.marlin.types;
      vllm = (pins.find "wheels" "wheel" "vllm").path;
      layers = final.baseLayers ++ [ final.inventory ] ++ final.topLayers;
      base = final.baseLayers;
      extra = final.extraLayers;
      inputs = map (pin: removeAttrs pin [ "path" ]) (pins.sets.system ++ pins.sets.wheels ++ pins.sets.build);
    };
  } // { inherit (final.gpu.csrc) planners; };
}
