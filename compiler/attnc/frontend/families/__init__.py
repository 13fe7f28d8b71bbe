"""Reads a `config.json` through its family's own function, and writes the spec that it gives."""
