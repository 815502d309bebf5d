"""Resolution by uv, and the lock file."""
