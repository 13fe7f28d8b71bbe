"""The nodes that attend."""
