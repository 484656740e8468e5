"""BFGS updates and the forms of an inverse factor, as pure functions on arrays."""
