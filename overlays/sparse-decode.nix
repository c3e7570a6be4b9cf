# Control, with kiln's sparse attention kernel for steps of up to 64 tokens. Needs an H100 or H200.
final: prev:
let
  inherit (final.target) gpu name;
  # A target's port may have it already.
  plus = list: one: if builtins.elem one list then list else list ++ [ one ];
in
{
  kernels =
    if gpu.capability == 90 then plus prev.kernels ../kernels/attention
    else throw "the arm sparse-decode does not suit the target ${name}: its kernel is for an H100 or H200";
  patches = plus prev.patches ../patches/sparse-decode.patch;
  serve = prev.serve // {
    env = prev.serve.env // { KILN_SPARSE_DECODE = "1"; };
  };
  log = prev.log // {
    "KILN_SPARSE_DECODE=1 --attention-backend=FLASH_ATTN_MLA_SPARSE" = "Using kiln's SM90 sparse attention kernel";
  };
}
