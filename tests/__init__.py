"""kiln's tests. docs/testing.md says which folder runs where."""
