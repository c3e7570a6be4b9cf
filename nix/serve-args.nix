# A profile's flags as command-line words: true is a bare flag, false its --no- form, null leaves the flag
# out, a list gives several words, and an attribute set is JSON.
args:
let
  words = name:
    let
      value = args.${name};
      word = each:
        if builtins.isString each then each
        else if builtins.isPath each then
          throw "serve.args.${name} is a file that the image lacks; add it with extraLayers, and give its path there as a string"
        else builtins.toJSON each;
    in
    if value == null then [ ]
    else if builtins.isBool value then [ (if value then "--${name}" else "--no-${name}") ]
    else [ "--${name}" ] ++ map word (if builtins.isList value then value else [ value ]);
in
builtins.concatMap words (builtins.attrNames args)
