"""What the base layers hold: each package, what it bundles, its licence and its files.

`derivation` makes a small layer of this for people and scanners, and a list from which `sbom` writes SPDX.
"""
