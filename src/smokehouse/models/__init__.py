"""A user's model without its weights: from a folder, a configuration or the hub."""
