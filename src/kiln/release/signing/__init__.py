"""Signatures and attestations."""
