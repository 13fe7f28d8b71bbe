"""The intermediate representation: operations, masks and their proofs, and state."""
