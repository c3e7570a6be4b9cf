{
  description = "Our vLLM image, built with kiln";

  # Name your clone of kiln, or the repository that you cloned it from.
  inputs.kiln.url = "git+file:///path/to/kiln";

  outputs = { self, kiln }: {
    packages.x86_64-linux.default = (kiln.lib.mkArm {
      name = "site";
      flake = self;
      overlays = [ kiln.overlays.control kiln.overlays.default (import ./site.nix) ];
    }).image;

    # `nix run .#kiln -- build --flake .` uses the kiln that flake.lock names.
    apps.x86_64-linux.kiln = kiln.apps.x86_64-linux.default;
  };
}
