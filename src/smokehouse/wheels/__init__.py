"""Access to indexes, and the verified store of wheels."""
