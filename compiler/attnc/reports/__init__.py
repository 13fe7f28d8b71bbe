"""A plan for people to read: the summary, `explain` and the memory that it needs."""
