# Control, with the experts' weights read a layer at a time. The parameters get the same bytes.
final: prev: {
  patches = prev.patches ++ [ ../patches/fast-load.patch ];
  serve = prev.serve // {
    env = prev.serve.env // { KILN_FAST_LOAD = "1"; };
  };
}
