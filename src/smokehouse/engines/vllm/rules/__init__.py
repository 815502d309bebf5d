"""The rules that know vLLM. Each is a function from a deployment to findings."""
