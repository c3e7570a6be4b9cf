# `run { name; program; spec; }` is a derivation that calls `build(spec, out)` in the Python module
# `program`. It depends on that module and what it imports, and on no other source file.
{ pins }:
let
  inherit (import ./util.nix) optional pick;
  inherit (pins) seed;

  run = { name, program, spec, withLibraries ? true }:
    let
      files = (import ./imports.nix ../src).closure [ "kiln.build.builders.__main__" program ];
    in
    derivation {
      inherit name;
      system = "x86_64-linux";
      builder = "${seed}/glibc/ld-linux-x86-64.so.2";
      args = [ "--library-path" "${seed}/glibc:${seed}/lib" "${seed}/bin/python3" "-sBm" "kiln.build.builders" program ];
      spec = builtins.toJSON spec;
      passAsFile = [ "spec" ];
      PYTHONPATH = builtins.concatStringsSep ":" ([ (pick "builder" ../src files) ] ++ optional withLibraries libraries);
      PYTHONHASHSEED = "0";
      PYTHONUTF8 = "1";
    };

  libraries = run {
    name = "builder-libraries";
    program = "kiln.build.builders.libraries";
    spec.wheels = map (pin: pin.path) (pins.ofKind "wheel" pins.sets.build);
    withLibraries = false;
  };
in
run
