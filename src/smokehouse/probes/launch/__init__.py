"""The launch rung: the forward rung's probes, on a virtual card."""
