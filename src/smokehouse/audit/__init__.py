"""The audit's model, and the rules that hold for any wheel: from facts to findings."""
