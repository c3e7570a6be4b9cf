# Nix ignores an attribute that nothing reads, so a misspelt one would build the wrong image in silence.
let
  inherit (builtins) attrNames elemAt filter foldl' genList head length stringLength substring;

  letters = word: genList (index: substring index 1 word) (stringLength word);
  min = a: b: if a < b then a else b;
  last = list: elemAt list (length list - 1);

  # Levenshtein's distance, a row at a time.
  distance = one: other:
    let
      columns = letters other;
      nextRow = above: letter: foldl'
        (row: column:
          let
            at = length row;
            changed = elemAt above (at - 1) + (if letter == column then 0 else 1);
          in
          row ++ [ (min changed (min (last row) (elemAt above at) + 1)) ])
        [ (head above + 1) ]
        columns;
    in
    last (foldl' nextRow (genList (index: index) (length columns + 1)) (letters one));
in
rec {
  # The known word that `word` is a slip for, or null.
  meant = word: known:
    let
      scored = map (each: { word = each; slips = distance word each; }) known;
      close = filter (each: each.slips <= (if stringLength each.word > 4 then 2 else 1)) scored;
    in
    if close == [ ] then null else (head (builtins.sort (a: b: a.slips < b.slips) close)).word;

  hint = word: known:
    if meant word known == null then "the choices are ${toString known}" else "did you mean ${meant word known}?";

  # `set`, once it is seen to hold only `known` names.
  only = what: known: set:
    let
      unknown = attrNames (removeAttrs set known);
    in
    if !builtins.isAttrs set then throw "${what} must be an attribute set, not a ${builtins.typeOf set}"
    else if unknown == [ ] then set
    else throw "${what} has no attribute '${head unknown}'; ${hint (head unknown) known}";

  # `set` over its `defaults`, in which null stands for an attribute that must be given.
  filled = what: defaults: set:
    let
      whole = defaults // only what (attrNames defaults) set;
      missing = filter (key: whole.${key} == null) (attrNames whole);
    in
    if missing == [ ] then whole else throw "${what} lacks '${head missing}'";
}
