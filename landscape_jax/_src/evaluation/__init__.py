"""The loss at every point of a projection."""
