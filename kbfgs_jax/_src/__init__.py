"""The implementation. `alias` holds the optimizer; start there."""
