"""The reader of models."""
