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

  # What patches may call. They are not searched for their imports, since Nix cannot read one saved as UTF-16.
  forPatches = whole "kiln_vllm/features";
  forKernels = concatMap (file: imports.modulesIn (../kernels/kiln_kernels + "/${file}")) (sourcesIn ../kernels/kiln_kernels);
  sources = imports.closure (concatMap modulesOf (builtins.attrValues programs) ++ forPatches ++ forKernels);

  # A package's data: what is not Python, beside its modules or in folders that are no packages.
  dataOf = package:
    let
      isPackage = name: builtins.pathExists (../src + "/${package}/${name}/__init__.py");
      isData = name: kind: if kind == "directory" then name != "__pycache__" && !isPackage name else !hasSuffix ".py" name;
      entries = builtins.readDir (../src + "/${package}");
    in
    concatMap (name: optional (isData name entries.${name}) "${package}/${name}") (builtins.attrNames entries);

  packages = map dirOf (filter (file: hasSuffix "/__init__.py" file && file != "kiln/__init__.py") sources);
  files = sources ++ concatMap dataOf packages;

  # What every interpreter runs as it starts. It lies outside the package, so that a checkout's `kiln` can still come first.
  besideKiln = builtins.listToAttrs (map
    (name: { name = "${final.sitePackages}/${name}"; value = ../src/kiln_vllm/site_packages + "/${name}"; })
    (filesUnder ../src/kiln_vllm/site_packages));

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

  layers = [
    (layer.fromTrees { name = "cuda-home"; trees."" = "${cudaHome}/root"; packages = "${cudaHome}/packages.json"; })
    (layer.fromTrees {
      name = "runtime";
      trees = besideKiln // { "usr/bin" = commands; ${final.sitePackages} = pick "kiln-runtime" ../src files; };
    })
  ];
}
