# Control, with the draft's first pass computing experts for one row of each request.
final: prev:
let
  patch = ../patches/draft-used-rows.patch;
in
{
  patches =
    if builtins.elem patch prev.patches then prev.patches
    else if prev.serve.args ? speculative-config then prev.patches ++ [ patch ]
    else throw "the arm draft-used-rows does not suit the target ${final.target.name}: it has no draft model";
  serve = prev.serve // {
    env = prev.serve.env // { KILN_DRAFT_USED_ROWS = "1"; };
  };
  log = prev.log // {
    "KILN_DRAFT_USED_ROWS=1 --speculative-config" = "The draft's first pass computes experts only for the rows";
  };
}
