"""The probes' harness, and the probes that need no vLLM.

They run on the stack's Python, and are copied there at run time, so changing one changes no image.
A probe is a module whose `run` returns what it saw, or raises `Mismatch` or `CannotTell`. It only
observes: `run/verdict.py` decides what that comes to.
"""
