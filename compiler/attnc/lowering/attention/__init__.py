"""Chooses the write, the keys and the kernel of each layer that attends, for each phase."""
