"""Builders that run nvcc. Each module is the program of one kind of derivation."""
