"""Pins: reading the lock files, moving them, and fetching the files that they name."""
