"""kiln-selftest: serve a small GLM with the image's profile, and check what comes back."""
