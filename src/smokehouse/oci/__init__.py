"""Layouts, the registry and the engine. Nothing here knows of vLLM."""
