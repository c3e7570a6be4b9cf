"""The plan of a gate run, and the user's files that it names."""
