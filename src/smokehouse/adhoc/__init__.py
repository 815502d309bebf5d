"""Audits with no matrix: of any pins, of a pasted report, and in search of a stack."""
