"""`kiln lock`: bring lock files into line with wanted.toml, and move pins."""
