"""The implementation: a projection is evaluated to a surface, which is measured or drawn."""
