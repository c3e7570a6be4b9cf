# An overlay that adds features to an arm and switches them on, unless `refusal final prev` gives a reason.
arm: names: refusal: final: prev:
let
  reason = refusal final prev;
in
{
  features = prev.features ++ names;
  serve =
    if reason == null then prev.serve // { env = prev.serve.env // (import ./features.nix).switches names; }
    else throw "the arm ${arm} does not suit the target ${final.target.name}: ${reason}";
}
