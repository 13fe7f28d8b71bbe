"""Evaluates a spec into the IR."""
