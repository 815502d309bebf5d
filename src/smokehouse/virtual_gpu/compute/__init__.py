"""The card's Python half: operators whose kernels are machine code are computed on the host.

It runs in every Python process that has the card, under the name that sitecustomize.py gives it.
So its imports are relative, and it imports nothing else of Smokehouse.
"""
