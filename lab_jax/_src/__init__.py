"""The implementation. `transform` holds the optimizer; start there."""
