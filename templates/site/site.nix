# What differs from kiln's default image. kiln's docs/build/arms.md lists all that an overlay may set.
final: prev: {
  # Your own patches, such as ./mine.patch. They apply after kiln's.
  patches = prev.patches ++ [ ];

  serve = prev.serve // {
    args = prev.serve.args // { max-model-len = 131072; };
  };
}
