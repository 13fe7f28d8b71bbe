"""Puts a model into its folder, so that the folder always holds a whole one."""
