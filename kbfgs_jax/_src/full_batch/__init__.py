"""Minimizing a deterministic loss to high precision."""
