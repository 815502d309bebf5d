"""What Smokehouse knows of the servers that it proves. There is one: vLLM."""
