"""Choosing the release that a channel should run: pinning it, and rolling it back."""
