"""What a wheel holds. Nothing here judges it, and none of its code is run."""
