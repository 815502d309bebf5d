"""`check --run`: serve the user's model on virtual cards, and say what to change if that fails."""
