"""Named rewrites of a group's schedule. A backend lists those that it uses."""
