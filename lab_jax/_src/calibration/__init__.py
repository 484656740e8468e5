"""Quantizing a trained model: curvature from a few batches, and rounding under it."""
