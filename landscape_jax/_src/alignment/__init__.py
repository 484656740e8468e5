"""Permutations of units that leave a network's function unchanged."""
