"""Attention, composed from the parts that the plan names: a write, keys and a kernel."""
