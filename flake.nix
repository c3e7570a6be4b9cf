{
  description = "Bit-reproducible vLLM images, first of all for GLM-5.2 on 4x H200";

  # There are no inputs: nix/locks is the lock, and docs/develop/design.md says why.
  outputs = { self }:
    let
      inherit (import ./nix/util.nix) mapAttrs';
      kiln = import ./nix { source = import ./nix/revision.nix self; };
      armImages = mapAttrs' (name: arm: { name = "image-${name}"; value = arm.image; }) kiln.arms;
      targetImages = mapAttrs'
        (name: _: { name = "target-${name}"; value = ((kiln.forTarget name).arm "default").image; })
        kiln.targets;
      develop = import ./nix/develop.nix kiln.arms.default;
    in
    {
      inherit (kiln) overlays;
      lib = { inherit (kiln) arm forTarget mkArm targets; };
      packages.x86_64-linux = armImages // targetImages // {
        inherit (kiln.arms.default) image inputs;
        default = kiln.arms.default.image;
      };
      checks.x86_64-linux = import ./nix/checks.nix kiln;
      # It runs with the host's Python, because it is what puts the pinned one into the store.
      # Nix 2.8 takes every path that a program's name refers to for a derivation.
      apps.x86_64-linux.default = { type = "app"; program = builtins.unsafeDiscardStringContext "${self}/kiln"; };
      devShells.x86_64-linux.default = develop.shell;
      formatter.x86_64-linux = develop.formatter;
      templates.default = {
        path = ./templates/site;
        description = "A vLLM image with your own patches and settings";
        welcomeText = "Set `inputs.kiln.url` in flake.nix, `git add` the files, and run `nix run .#kiln -- build --flake .`";
      };
    };
}
