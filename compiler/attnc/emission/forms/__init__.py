"""One module for each cache form, behind the interface in `base`."""
