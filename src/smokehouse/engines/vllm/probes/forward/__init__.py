"""The forward rung's probes of vLLM's kernels, its engine and its server."""
