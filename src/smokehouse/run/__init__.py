"""The one way to run a stack: a plan goes to a runner, and what is observed gets a verdict."""
