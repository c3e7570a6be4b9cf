"""The programs that Nix derivations run. Each has a `build(spec, out)`; see nix/run.nix."""
