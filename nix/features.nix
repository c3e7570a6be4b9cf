# A feature's folder as its manifest. docs/develop/features.md describes each key.
let
  inherit (builtins) attrNames concatMap elem filter head replaceStrings;
  inherit (import ./util.nix) optional stems unique;
  inherit (import ./spelling.nix) filled hint;

  folder = ../src/kiln_vllm/features;
  dashed = path: replaceStrings [ "_" ] [ "-" ] (builtins.unsafeDiscardStringContext (baseNameOf path));
  isFeature = path: builtins.pathExists (path + "/feature.toml");
  own = builtins.listToAttrs (map (path: { name = dashed path; value = path; })
    (filter isFeature (map (name: folder + "/${name}") (attrNames (builtins.readDir folder)))));

  # null stands for a key that must be given.
  defaults = {
    summary = null;
    why = null;
    drop_when = null;
    switch = "";
    patches = [ ];
    kernels = [ ];
    requires = [ ];
    needs = [ ];
    reports = "";
    extends = { };
  };

  read = path:
    let
      name = dashed path;
      what = "the feature ${name}'s feature.toml";
      manifest = filled what defaults (fromTOML (builtins.readFile (path + "/feature.toml")));
      # A patch may lie in the feature's folder, and so may its CUDA.
      patch = stem: head (filter builtins.pathExists [ (path + "/${stem}.patch") ] ++ [ (../patches + "/${stem}.patch") ]);
    in
    if builtins.match "[a-z][a-z0-9_]*" (baseNameOf path) == null then
      throw "a feature's folder is a Python package, so ${baseNameOf path} must be named with a-z, 0-9 and _"
    else if !isFeature path then throw "the feature ${name} has no feature.toml that git tracks"
    else if !elem manifest.reports [ "" "rank" "server" ] then throw "${what}: reports must be rank or server"
    else if manifest.switch != "" && manifest.reports == "" then
      throw "${what} has a switch, so it must say who reports whether it is active: reports = \"rank\" or \"server\""
    else {
      inherit name path;
      manifest = manifest // { inherit name; };
      patches = map patch manifest.patches;
      kernels = map (each: ../kernels + "/${each}") manifest.kernels ++ optional (stems "cu" path != [ ]) path;
    };

  # One of kiln's features by its name, or any other by its folder.
  find = given:
    if !builtins.isString given then read given
    else read own.${given} or (throw "git tracks no feature '${given}', so `git add` its folder if it is new; ${hint given (attrNames own)}");
in
rec {
  # These features and those that they require, each once.
  resolve = given:
    let
      listed = map find given;
      required = name: if elem name (map (each: each.name) listed) then [ ] else [ name ];
      more = unique (concatMap (each: concatMap required each.manifest.requires) listed);
    in
    if more == [ ] then unique listed else resolve (given ++ more);

  # The variables that switch these features on.
  switches = given: builtins.listToAttrs (map (name: { inherit name; value = "1"; })
    (filter (name: name != "") (map (each: (find each).manifest.switch) given)));
}
