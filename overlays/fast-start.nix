# Control, which has all that this arm had.
final: prev: { }
