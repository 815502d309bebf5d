"""The callers of `run/` that have a matrix: smoke, bake and calibrate."""
