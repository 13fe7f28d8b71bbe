"""The ways in which checkpoints hold quantised weights, one to a module."""
