# The few general functions that kiln would otherwise take from nixpkgs.
rec {
  optional = condition: value: if condition then [ value ] else [ ];

  unique = builtins.foldl' (kept: each: if builtins.elem each kept then kept else kept ++ [ each ]) [ ];

  mapAttrs' = f: set: builtins.listToAttrs (map (name: f name set.${name}) (builtins.attrNames set));

  genAttrs = names: f: builtins.listToAttrs (map (name: { inherit name; value = f name; }) names);

  splitString = pattern: text: builtins.filter builtins.isString (builtins.split pattern text);

  hasPrefix = prefix: text: builtins.substring 0 (builtins.stringLength prefix) text == prefix;

  hasSuffix = suffix: text:
    let start = builtins.stringLength text - builtins.stringLength suffix;
    in start >= 0 && builtins.substring start (-1) text == suffix;

  # The stems of a folder's files that end in .EXTENSION.
  stems = extension: folder:
    builtins.concatMap
      (name: let match = builtins.match "(.+)\\.${extension}" name; in if match == null then [ ] else match)
      (builtins.attrNames (builtins.readDir folder));

  # The files under a folder, at any depth, relative to it.
  filesUnder = folder:
    let
      entries = removeAttrs (builtins.readDir folder) [ "__pycache__" ];
      files = name:
        if entries.${name} == "directory" then map (each: "${name}/${each}") (filesUnder (folder + "/${name}")) else [ name ];
    in
    builtins.concatMap files (builtins.attrNames entries);

  # Apply `final: prev:` overlays, in order, to a `final:` scope.
  extend = scope: overlays:
    let
      final = builtins.foldl' (prev: overlay: prev // overlay final prev) (scope final) overlays;
    in
    final;

  # A store copy of some files and folders under `root`, so that editing any other rebuilds nothing.
  pick = name: root: wanted:
    builtins.path {
      inherit name;
      path = root;
      filter = path: _:
        let
          relative = builtins.substring (builtins.stringLength (toString root) + 1) (-1) path;
          related = each: hasPrefix "${each}/" "${relative}/" || hasPrefix "${relative}/" each;
        in
        baseNameOf path != "__pycache__" && builtins.any related wanted;
    };
}
