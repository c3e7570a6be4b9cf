"""kiln's tests. docs/develop/testing.md says which folder runs where."""
