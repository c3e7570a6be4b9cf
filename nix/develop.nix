# The development shell and the formatter, from the pins that the checks use.
{ layer, pins, run, sitePackages, system, ... }:
let
  checkTools = layer.unpack "check-tools" [ (layer.fromWheels { name = "check-tools"; wheels = pins.sets.check; }) ];

  # Each command is a line of bash, in which `start` runs a program with the image's loader and libraries.
  commands = name: lines: run {
    inherit name;
    program = "kiln.build.builders.host_commands";
    spec = {
      inherit lines;
      system = "${system}/root";
      packages = "${checkTools}/${sitePackages}";
      patchelf = (pins.find "build" "conda" "patchelf").path;
    };
  };

  ruff = "start ${checkTools}/usr/bin/ruff";
  python = "start ${system}/root/usr/bin/python3";
  tools = commands "kiln-tools" {
    inherit ruff;
    python3 = python;
    mypy = "${python} -m mypy";
    pytest = "${python} -m pytest";
  };
in
{
  inherit checkTools;

  # `nix fmt` runs the program that has the derivation's name.
  formatter = commands "kiln-fmt" { kiln-fmt = "${ruff} format"; };

  # `nix develop` asks this derivation's bash for its variables. It reads $stdenv/setup first.
  shell = derivation {
    name = "kiln-shell";
    system = "x86_64-linux";
    builder = "${tools}/libexec/bash";
    args = [ "-c" ": > $out" ];
    outputs = [ "out" ];
    stdenv = tools;
  };
}
