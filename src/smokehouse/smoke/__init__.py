"""Runners and rungs, on the host."""
