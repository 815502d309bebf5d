"""The rules. Each is a function from a scene to findings."""
