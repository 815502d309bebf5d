"""Transformers on the CPU, as the judge of a user's model.

All but `cutting` and `agreement` import it, so `loading.prepare` must have run before them.
"""
