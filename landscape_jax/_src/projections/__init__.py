"""Grids of points in parameter space."""
