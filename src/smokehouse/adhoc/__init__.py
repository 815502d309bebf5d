"""Audits with no matrix: of any pins, of a pasted report, and in search of a stack."""

FIX_SECONDS = 600  # for trying fixes on each card, unless the user gives another time
