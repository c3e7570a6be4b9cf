# What an arm's GPU code adds to its image: compiled libraries and their report.
final:
let
  inherit (import ../util.nix) genAttrs mapAttrs' optional pick;
  inherit (final) layer pins run;
  inherit (import ../spelling.nix) only;
  inherit (final.target.gpu) capability;
  flags = import ./flags.nix;
  arch = "sm_${toString capability}";
  tools = import ./tools.nix { inherit pins run; };

  when = condition: set: if condition then set else { };
  installed = mapAttrs' (path: value: { name = "${final.sitePackages}/${path}"; inherit value; });

  hasMarlin = (only "marlin" [ "flags" "types" ] final.marlin).types != [ ];
  csrc = import ./csrc.nix { inherit capability tools; } final;
  marlin = import ./marlin.nix { inherit pins run tools; } csrc.marlinSources final.marlin;
  flashinfer = genAttrs final.flashinferModules (import ./flashinfer.nix { inherit capability tools; });
  kernels = builtins.listToAttrs (map
    (folder: {
      name = baseNameOf (toString folder);
      value = import ./kernels.nix { inherit tools; } final.kernelFlags folder;
    })
    final.kernels);

  files = {
    flashinfer = mapAttrs' (name: value: { name = "flashinfer/data/aot/${name}/${name}.so"; inherit value; }) flashinfer;
    marlin = when hasMarlin { "vllm/_marlin_sm90.so" = marlin; };
    kernels = mapAttrs' (name: value: { name = "kiln_kernels/_${name}.so"; inherit value; }) kernels;
  };

  report = run {
    name = "gpu-report";
    program = "kiln.build.nvcc.report";
    spec = {
      inherit arch hasMarlin;
      libraries = installed (files.flashinfer // files.marlin // files.kernels // csrc.libraries)
        // final.precompiled.files;
      upstream = run {
        name = "vllm-gpu-code.json";
        program = "kiln.build.nvcc.scan_wheel";
        spec = { inherit arch; wheel = (pins.find "wheels" "wheel" "vllm").path; };
      };
      flags = { link-operators = flags.linkOperators; } // csrc.flags
        // when hasMarlin { nvcc-marlin = final.marlin.flags; }
        // when (flashinfer != { }) { nvcc-flashinfer = flags.flashinfer capability; link-flashinfer = flags.linkFlashinfer; }
        // when (kernels != { }) { nvcc-kernels = final.kernelFlags; };
    };
  };

  package = "${pick "kiln-kernels" ../../kernels [ "kiln_kernels" ]}/kiln_kernels";
  fromTrees = name: trees: layer.fromTrees { inherit name trees; };
  routed = builtins.any (patch: baseNameOf (toString patch) == "marlin-moe-sm90.patch") final.patches;
in
{
  inherit csrc flashinfer kernels marlin package;
  inherit (tools) toolchain;

  # The audit counts on the patch to keep upstream's PTX out of reach.
  report =
    if hasMarlin && capability != 90 then
      throw "kiln compiles Marlin only for Hopper, and the target ${final.target.name} is ${arch}; leave marlinTypes out"
    else if hasMarlin && !routed then
      throw "the arm ${final.arm} lacks the feature marlin-sm90, so Hopper would run Marlin from PTX"
    else if routed && !hasMarlin && capability == 90 then
      throw "the arm ${final.arm} has the feature marlin-sm90, but marlin.types is empty, so there is no library to load"
    else report;

  layers = optional (flashinfer != { }) (fromTrees "flashinfer-modules" (installed files.flashinfer))
    ++ optional hasMarlin (fromTrees "marlin" (installed files.marlin))
    ++ optional (csrc.libraries != { }) (fromTrees "csrc" (installed csrc.libraries))
    ++ optional (final.precompiled.files != { }) (fromTrees "precompiled" final.precompiled.files)
    ++ optional (kernels != { }) (fromTrees "kernels" (installed (files.kernels // { kiln_kernels = package; })))
    ++ [ (fromTrees "gpu-record" { "etc/kiln/gpu-code.json" = "${report}/record.json"; }) ];
}
