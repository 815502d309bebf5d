"""The compiled operators of vLLM and its libraries in plain torch, for the virtual card.

The card imports each module here. See virtual_gpu/compute/answering.py for what a reference is.
"""
