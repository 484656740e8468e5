"""Experiments on loss surfaces and RK2."""
