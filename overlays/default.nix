# The image to ship: control, with what has won its measurement on the target switched on.
final: prev:
let
  # A flag's JSON keeps the keys that the tuning does not name.
  tuned = flag: value:
    if builtins.isAttrs value && builtins.isAttrs (prev.serve.args.${flag} or null) then prev.serve.args.${flag} // value
    else value;
in
{
  serve = prev.serve // {
    args = prev.serve.args // builtins.mapAttrs tuned final.target.tuned.args;
    env = prev.serve.env // (import ../nix/features.nix).switches final.target.tuned.features // final.target.tuned.env;
  };
}
