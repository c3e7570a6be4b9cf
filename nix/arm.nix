# An arm: a target's scope with some overlays applied, unless they misspell an attribute.
{ name, overlays, source, target }:
let
  inherit (builtins) attrNames filter mapAttrs;
  inherit (import ./util.nix) extend;
  inherit (import ./spelling.nix) meant;

  scope = import ./scope.nix { inherit name source target; };
  arm = extend scope overlays;
  known = attrNames (scope arm);

  # An overlay may have attributes of its own. One is in use if the image does not evaluate without it.
  isUsed = attribute:
    let
      spoil = mapAttrs (key: value: if key == attribute then throw "spoilt" else value);
      spoilt = extend scope (map (overlay: final: prev: spoil (overlay final prev)) overlays);
    in
    !(builtins.tryEval spoilt.image.drvPath).success;

  judge = path: attribute:
    let
      what = "the arm ${name} sets '${attribute}', which nothing reads";
      nested = filter (set: builtins.isAttrs arm.${set} && arm.${set} ? ${attribute}) [ "serve" "marlin" "precompile" ];
      guess = if nested == [ ] then meant attribute known else "${builtins.head nested}.${attribute}";
    in
    if guess == null then builtins.trace "warning: ${what}" path else throw "${what}; did you mean ${guess}?";

  unread = filter (attribute: !isUsed attribute) (attrNames (removeAttrs arm known));
  judged = path: builtins.foldl' judge path unread;
in
# Only building asks, since judging evaluates the whole image.
arm // {
  image = arm.image // { drvPath = judged arm.image.drvPath; outPath = judged arm.image.outPath; };
  extend = overlay: import ./arm.nix { inherit name source target; overlays = overlays ++ [ overlay ]; };
}
