"""Markov chains, and the random draws in them."""
