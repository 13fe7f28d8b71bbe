"""One record for each execution provider: what it can do, and its lowering rules."""
