"""A stand-in for an NVIDIA card and its driver, which judges each launch and computes its result.

cards.py runs on the host. The rest runs where the card does, on the stack's Python.
"""
