"""What the host, the probes and an image's scripts all use. It needs only the standard library."""
