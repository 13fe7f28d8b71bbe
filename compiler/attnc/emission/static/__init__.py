"""Fixed buffers, read in shapes that follow from the inputs' shapes and not from their data."""
