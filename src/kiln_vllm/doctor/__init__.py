"""kiln-doctor: find in seconds what would otherwise fail after the weights have loaded."""
