"""Packed weights: their storage, their files and their products."""
