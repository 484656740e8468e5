"""Grids, and the rules that fit them to weights."""
