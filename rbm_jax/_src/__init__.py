"""The implementation. `model` holds the energy; start there."""
