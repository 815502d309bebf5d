"""Render and build. What is under `scripts/` is copied into each build context."""
