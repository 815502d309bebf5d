"""The rules that hold for any wheel. Each is a function from a deployment to findings."""
