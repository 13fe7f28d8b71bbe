"""A checked model and a target to a plan: every decision, and why the alternatives lost."""
