"""The ways to start, stop and identify a side."""
