"""The probes' harness, and the probes that need no vLLM.

They run on the stack's Python, and import only the standard library, the stack and each other.
They are copied into a container at run time, so changing one changes no image. A probe is a module
with `run(expect)`: it returns what it saw, as text or `Seen`, or raises `Failed` or `NotRun`.
"""
