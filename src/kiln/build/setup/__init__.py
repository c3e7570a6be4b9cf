"""Set up a host: Nix, the pinned files in its store, and the pinned programs."""
