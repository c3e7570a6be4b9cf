"""Images in registries, layouts and bundles."""
