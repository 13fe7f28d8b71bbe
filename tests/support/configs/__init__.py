"""More tiny configs. Each module has `CONFIGS`, and may have a `distribution` for its tensors."""
