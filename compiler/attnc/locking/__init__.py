"""Lock files: a record of what a spec compiles to, and what differs between two such records."""
