"""Where keys and values are kept, and how a step is written there."""
