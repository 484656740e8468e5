"""Units, layers and stacks."""
