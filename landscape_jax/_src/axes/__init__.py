"""Which axes of a traced function's arrays can be permuted together without changing it.

Alignment asks this of a network's units, and splitting a batch asks it of the examples.
"""
