"""Tests of the installed runtime against the capability table."""
