"""A stand-in for an NVIDIA card and its driver, which judges each launch and computes nothing.

cards.py runs on the host. build.py and log.py run where the card does, on the stack's Python.
"""
