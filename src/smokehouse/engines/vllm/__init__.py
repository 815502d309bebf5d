"""All that Smokehouse knows of vLLM. Its names are in layout.toml, and its habits in the code."""
