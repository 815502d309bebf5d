"""The audit: pure rules from facts and a target to findings."""
