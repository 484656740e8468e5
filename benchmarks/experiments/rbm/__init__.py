"""Experiments on RBMs."""
