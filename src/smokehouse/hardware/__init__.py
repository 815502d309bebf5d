"""What is known of targets, CUDA and base systems. The facts are in the TOML files."""
