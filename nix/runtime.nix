# kiln's own Python in the image, and the /usr/local/cuda that it points compilers to.
# Only what can run there is shipped, so that an edit to host code keeps the digest.
final:
let
  inherit (builtins) concatMap filter;
  inherit (import ./util.nix) filesUnder hasPrefix hasSuffix optional pick;
  inherit (final) layer pins run;
  imports = import ./imports.nix ../src;

  # Each is a command in /usr/bin that calls the module's `main`.
  programs = {
    kiln-serve = "kiln_vllm.entrypoint.serve";
    kiln-doctor = "kiln_vllm.doctor.__main__";
    kiln-selftest = "kiln_vllm.selftest.__main__";
    kiln-hollow-gpu = "kiln_vllm.hollow_gpu.__main__";
    kiln-list-kernels = "kiln_vllm.jit.listing";
    kiln-deepgemm-nvcc = "kiln_vllm.jit.for_deepgemm";
  };

  sourcesIn = folder: filter (hasSuffix ".py") (filesUnder folder);
  dotted = file: builtins.replaceStrings [ "/" ] [ "." ] (builtins.substring 0 (builtins.stringLength file - 3) file);

  whole = folder: map (file: dotted "${folder}/${file}") (sourcesIn (../src + "/${folder}"));

  # A program that is a package ships whole, since it may hand vLLM a module by name.
  modulesOf = module:
    if hasSuffix ".__main__" module then whole (dirOf (builtins.replaceStrings [ "." ] [ "/" ] module)) else [ module ];

  # A feature ships whole, with all that it imports.
  inherit (final) resolvedFeatures;
  importsOf = folder: concatMap (file: imports.modulesIn (folder + "/${file}")) (sourcesIn folder);
  forFeatures = [ "kiln_vllm.features" ] ++ concatMap (feature: importsOf feature.path) resolvedFeatures;
  # Upstream with only what it cannot start without has no plugin.
  hasPlugin = final.features != final.target.features && final.features != [ ];
  plugin = if hasPlugin then whole "kiln_vllm/plugin" else [ ];
  shared = filter (module: !hasPrefix "kiln_vllm.features." module) forFeatures;
  sources = imports.closure (concatMap modulesOf (builtins.attrValues programs) ++ plugin ++ shared);

  # A package's data: what is not Python, beside its modules or in folders that are no packages.
  dataOf = package:
    let
      isPackage = name: builtins.pathExists (../src + "/${package}/${name}/__init__.py");
      isData = name: kind: if kind == "directory" then name != "__pycache__" && !isPackage name else !hasSuffix ".py" name;
      entries = builtins.readDir (../src + "/${package}");
    in
    concatMap (name: optional (isData name entries.${name}) "${package}/${name}") (builtins.attrNames entries);

  # These hold no data, only other packages and features.
  isLeaf = file: !builtins.elem (dirOf file) [ "kiln" "kiln_vllm" "kiln_vllm/features" ];
  packages = map dirOf (filter (file: hasSuffix "/__init__.py" file && isLeaf file) sources);
  files = sources ++ concatMap dataOf packages;

  # What every interpreter runs as it starts. It lies outside the package, so that a checkout's `kiln` can still come first.
  besideKiln = builtins.listToAttrs (map
    (name: { name = "${final.sitePackages}/${name}"; value = ../src/kiln_vllm/site_packages + "/${name}"; })
    (filesUnder ../src/kiln_vllm/site_packages));

  # What is compiled or applied goes into other layers.
  sourceOf = { path, ... }:
    pick "feature" path (filter (file: builtins.match ".*\\.(cu|cuh|h|patch)" file == null) (filesUnder path));
  featureTrees = builtins.listToAttrs (map
    (each: {
      name = "${final.sitePackages}/kiln_vllm/features/${builtins.replaceStrings [ "-" ] [ "_" ] each.name}";
      value = sourceOf each;
    })
    resolvedFeatures);

  # By these vLLM finds the plugin.
  entryPoints = {
    "${final.sitePackages}/kiln_vllm-0.dist-info/METADATA" =
      builtins.toFile "METADATA" "Metadata-Version: 2.1\nName: kiln-vllm\nVersion: 0\n";
    "${final.sitePackages}/kiln_vllm-0.dist-info/entry_points.txt" = builtins.toFile "entry_points.txt" ''
      [vllm.general_plugins]
      kiln = kiln_vllm.plugin:register

      [vllm.stat_logger_plugins]
      kiln = kiln_vllm.plugin.metrics:ImageMetrics
    '';
  };
  package = pick "kiln-runtime" ../src files;

  commands = run {
    name = "runtime-commands";
    program = "kiln.build.builders.commands";
    spec = { inherit programs; };
    withLibraries = false;
  };

  cudaHome = run {
    name = "cuda-home";
    program = "kiln.build.builders.cuda_home";
    spec.stub = pins.find "build" "conda" "cuda-driver-dev_linux-64";
    spec.wheels = map (pin: pin.path) (filter (pin: hasPrefix "nvidia-" pin.name) (pins.ofKind "wheel" pins.sets.wheels));
  };
in
{
  inherit files;

  # The build stops here if a name that this code takes from vLLM has moved.
  report = run {
    name = "features";
    program = "kiln.build.builders.upstream_names";
    spec = {
      features = map (feature: feature.manifest) resolvedFeatures;
      users = { "the plugin" = package; }
        // (if final.kernels == [ ] then { } else { "the kernels' benchmarks" = final.gpu.package; })
        // builtins.listToAttrs (map (each: { name = "the feature ${each.name}"; value = sourceOf each; }) resolvedFeatures);
      vllm = (pins.find "wheels" "wheel" "vllm").path;
      patches = final.patchLayers;
    };
  };

  layers = [
    (layer.fromTrees { name = "cuda-home"; trees."" = "${cudaHome}/root"; packages = "${cudaHome}/packages.json"; })
    (layer.fromTrees {
      name = "runtime";
      trees = besideKiln // featureTrees // (if hasPlugin then entryPoints else { })
        // { "usr/bin" = commands; ${final.sitePackages} = package; };
    })
  ];
}
