# Targets, and their arms.
{ source }:
let
  inherit (builtins) attrNames concatMap elem filter head;
  inherit (import ./util.nix) genAttrs splitString stems unique;
  inherit (import ./spelling.nix) hint only;

  overlays = genAttrs (stems "nix" ../overlays) (name: import (../overlays + "/${name}.nix"));
  targets = genAttrs (stems "nix" ../targets) (name: load (../targets + "/${name}.nix"));
  defaultTarget = "glm-5.2-4xh200";

  # A target is named for its file, which may be a function of kiln's own targets.
  load = file:
    let
      value = import file;
      name = builtins.unsafeDiscardStringContext (head (builtins.match "(.*)\\.nix" (baseNameOf file)));
    in
    import ./target.nix name (if builtins.isFunction value then value targets else value);

  find = target:
    if builtins.isAttrs target then import ./target.nix (target.name or (throw "a target needs a name")) target
    else if builtins.match ".*\\.nix" (toString target) != null then load target
    else targets.${target} or (throw "there is no target '${target}'; ${hint target (attrNames targets)}");

  # An arm of your own. It starts from upstream, so `overlays` usually begins with kiln's `control`.
  mkArm = { name, overlays, target ? defaultTarget, flake ? null }:
    let
      own = import ./own-flake.nix flake;
    in
    import ./arm.nix {
      inherit name;
      overlays = own.overlays ++ overlays;
      source = source // own.source;
      target = find target;
    };

  # The arms that are applied to make one, from control or stock up to itself.
  lineage = target:
    let
      control = mkArm { name = "control"; inherit target; overlays = [ overlays.control ]; };
      below = above: name:
        if elem name [ "control" "stock" ] then [ name ]
        else if elem name above then throw "the arm ${name} starts from itself"
        else if !(overlays ? ${name}) then throw "the arm ${head above} starts from '${name}', which is no arm"
        else below ([ name ] ++ above) ((overlays.${name} control control).startsFrom or "control") ++ [ name ];
    in
    below [ ];

  # One of kiln's arms, or several joined by "+". Each is applied over the arm that it starts from.
  armOf = target: name:
    let
      parts = splitString "\\+" name;
      applied = unique (concatMap (lineage target) (filter (part: elem part parts) (attrNames overlays)));
      unknown = filter (part: !(overlays ? ${part})) parts;
      refused = only "the target ${target.name}'s unsuited" (attrNames overlays) target.unsuited;
      unsuited = filter (part: refused ? ${part}) applied;
    in
    if unknown != [ ] then
      throw "there is no arm '${head unknown}'; the arms are ${toString (attrNames overlays)}"
    else if elem "stock" applied && elem "control" applied then
      throw "stock is upstream without the port, so it cannot be combined with another arm"
    else if unsuited != [ ] then
      throw "the target ${target.name} has no arm ${head unsuited}: ${target.unsuited.${head unsuited}}"
    else
      mkArm {
        inherit name target;
        overlays = map (part: overlays.${part}) applied;
      };

  # kiln's arms over a target, which is a name, a file or an attribute set.
  forTarget = given:
    let
      target = find given;
      suits = name: !builtins.any (each: target.unsuited ? ${each}) (lineage target name);
    in
    rec {
      arm = armOf target;
      arms = genAttrs (filter suits (attrNames overlays)) arm;
    };
in
{
  inherit forTarget mkArm overlays targets;
  inherit (forTarget defaultTarget) arm arms;
}
