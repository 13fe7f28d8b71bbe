"""The nodes for each operation of a tensor program but attention."""
