"""The step, the loop, and the run that they write."""
