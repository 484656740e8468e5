"""Curvature matrices, known by their products with vectors."""
