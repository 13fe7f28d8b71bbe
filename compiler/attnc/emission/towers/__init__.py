"""The graph of an image encoder."""
