"""Rewrites a planned model into the operations that are emitted. One pass to a file."""
