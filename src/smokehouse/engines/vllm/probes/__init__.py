"""The probes that import vLLM. They run on the stack's Python, as `smokehouse.probes` does."""
