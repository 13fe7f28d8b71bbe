"""A long step in tiles of queries, which keeps its memory linear in its length."""
