"""Experiments on K-BFGS."""
