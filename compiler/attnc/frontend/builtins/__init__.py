"""The built-in functions of the language, one file for each kind of operation."""
