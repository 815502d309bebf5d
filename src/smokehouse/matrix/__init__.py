"""Read, validate, expand and select from a matrix."""
