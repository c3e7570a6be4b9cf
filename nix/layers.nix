# The ways to make a layer. Each gives a folder with `blob`, `layer.json` and `files.json`.
{ pins, run }:
{
  fromWheels = { name, wheels }: run {
    name = "layer-${name}";
    program = "kiln.build.builders.wheel_layer";
    spec = {
      inherit name wheels;
      conflicts = builtins.filter
        (conflict: builtins.any (wheel: wheel.name == conflict.loser) wheels)
        pins.conflicts;
    };
  };

  # `trees` maps a path in the image ("" is the root) to a file or folder. Python sources get bytecode.
  fromTrees = { name, trees, writable ? [ ], packages ? null }: run {
    name = "layer-${name}";
    program = "kiln.build.builders.tree_layer";
    spec = { inherit name trees writable packages; };
  };

  # The last two say which changes something else compiles, and which it would miss.
  fromPatches = { patches, compileCsrc, flashinferModules, ... }: run {
    name = "layer-patches";
    program = "kiln.build.builders.patch_layer";
    spec = {
      inherit compileCsrc;
      precompiledFlashinfer = flashinferModules != [ ];
      patches = map (import ./named-patch.nix) patches;
      # Where two wheels have one path, the first is read.
      wheels =
        let
          losers = map (conflict: conflict.loser) pins.conflicts;
          parts = builtins.partition (pin: builtins.elem pin.name losers) (pins.ofKind "wheel" pins.sets.wheels);
        in
        map (pin: { inherit (pin) name path; }) (parts.wrong ++ parts.right);
    };
  };

  # Not a layer, but a report for the record: the files of `below` that `extra` replaces.
  overwrites = below: extra: run {
    name = "overwrites";
    program = "kiln.build.builders.overwrites";
    spec = { inherit below extra; };
    withLibraries = false;
  };

  # The opposite: layers as one folder in the store.
  unpack = name: layers: run {
    inherit name;
    program = "kiln.build.builders.unpack";
    spec = { inherit layers; };
  };
}
