"""Syntax trees to a checked model: attention groups, masks and a tensor program."""
