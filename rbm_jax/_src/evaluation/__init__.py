"""Likelihoods, and the quality of samples."""
