"""What builds an image: the pins, set-up, the flake, and the programs that its derivations run."""
