# What `nix flake check` builds. Each check sees only the files that it names.
kiln:
let
  inherit (kiln) arms;
  inherit (import ./util.nix) pick;
  inherit (arms.default) layer pins run system;
  site = root: "${root}/${arms.default.sitePackages}";

  tools = (import ./develop.nix arms.default).checkTools;

  # Runs each command with the image's Python, in a copy of `files`. `packages` are searched in order.
  check = name: { files, commands, packages ? [ ], env ? { }, passing ? [ 0 ] }: run {
    name = "check-${name}";
    program = "kiln.build.builders.check";
    spec = {
      inherit commands env passing;
      source = pick "source" ../. ([ "pyproject.toml" ] ++ files);
      system = "${system}/root";
      patchelf = (pins.find "build" "conda" "patchelf").path;
      programs.ruff = "${tools}/usr/bin/ruff";
      packages = packages ++ [ (site tools) ];
    };
  };

  # A check that runs pytest with `arguments`. Its `matching WORD` runs only the tests that -k selects.
  tests = name: { arguments, ... }@given:
    let
      pytest = [ "python3" "-m" "pytest" "-q" "-p" "no:cacheprovider" "--durations=5" ] ++ arguments;
      running = more: check name (removeAttrs given [ "arguments" ] // more);
      noTests = 5;
    in
    running { commands = [ pytest ]; }
    // { matching = word: running { commands = [ (pytest ++ [ "-k=${word}" ]) ]; passing = [ 0 noTests ]; }; };

  python = [ "benchmarks" "hatch_build.py" "kernels" "kiln" "src" "tests" ];
  support = [ "src" "tests/__init__.py" "tests/samples" "tests/support" ];

  # Python finds `vllm` and `kiln_kernels` here first, as an arm's layers leave them.
  patched = arm: layer.unpack "patched-vllm" (builtins.filter (each: each.name == "layer-vllm") arm.baseLayers ++ arm.topLayers);

  shipped = builtins.mapAttrs (name: _: (kiln.forTarget name).arm "default") kiln.targets;
  describe = arm: { inherit (arm) profile; inherit (arm.target) gpu model; };
  # These compile nothing that the default target has not.
  onHopper = builtins.filter (arm: arm.target.gpu.capability == 90) (builtins.attrValues shipped);

  # Evaluated now, so that a failure names its case.
  nixTests = import ../tests/nix;
in
{
  lint = check "lint" {
    files = python;
    commands = [ [ "ruff" "check" "--no-cache" ] [ "ruff" "format" "--check" "--no-cache" ] ];
  };

  types = check "types" {
    files = [ "kernels" "src" ];
    commands = [ [ "python3" "-m" "mypy" ] ];
  };

  unit = assert nixTests; tests "unit" {
    files = support ++ [ "benchmarks" "docs/develop/feature-list.md" "kernels/kiln_kernels" "nix/locks/wheels.json" "targets" "tests/unit" ];
    arguments = [ "--numprocesses=2" "--dist=loadfile" "tests/unit" ];
  };

  vllm = tests "vllm" {
    files = support ++ [ "benchmarks" "tests/vllm" ];
    # With the one patch that only an experiment has.
    packages = [ (site (patched (kiln.arm "default+marlin-atomic"))) (site arms.default.baseTree) ];
    env = {
      KILN_PROFILES = builtins.toFile "profiles.json" (builtins.toJSON (builtins.mapAttrs (_: arm: arm.profile) arms));
      KILN_TARGETS = builtins.toFile "targets.json" (builtins.toJSON (builtins.mapAttrs (_: describe) shipped));
      KILN_STOCK = site arms.default.baseTree;
      KILN_WHEEL = (pins.find "wheels" "wheel" "vllm").path;
      KILN_SDIST = run {
        name = "vllm-source";
        program = "kiln.build.builders.sdist";
        spec.archive = (pins.find "wheels" "sdist" "vllm").path;
        withLibraries = false;
      };
    };
    arguments = [ "tests/vllm" ];
  };

  images = tests "images" {
    files = support ++ [ "tests/image" ];
    env.KILN_IMAGES = builtins.toJSON (builtins.mapAttrs (_: arm: arm.image) arms);
    env.KILN_BASE_TREE = arms.default.baseTree;
    env.KILN_TARGET_IMAGES = builtins.toJSON (map (arm: arm.image) onHopper);
    arguments = [ "tests/image" ];
  };
}
