# One library from a folder like kernels/gemm, or from a feature's own. Its files may include each other and ../common.
{ tools }:
flags: folder:
let
  inherit (import ../util.nix) optional pick stems;
  name = baseNameOf (toString folder);
  isElsewhere = !builtins.pathExists (dirOf folder + "/common");
  headers = map (stem: "${name}/${stem}.h") (stems "h" folder)
    ++ map (stem: "${name}/${stem}.cuh") (stems "cuh" folder);

  unit = stem: tools.compile {
    flags = flags ++ optional isElsewhere "-Ikernels/common";
    source = "src/${name}/${stem}.cu";
    inputs = {
      inherit (tools) torch;
      src = pick "${name}-sources" (dirOf folder) ([ "${name}/${stem}.cu" "common" ] ++ headers);
    } // (if isElsewhere then { kernels = pick "common-sources" ../../kernels [ "common" ]; } else { });
  };
in
if stems "cu" folder == [ ] then
  throw "kernels holds ${name}, which has no .cu file that git tracks"
else
  tools.linkOperators "kiln-${name}.so" (map unit (stems "cu" folder))
