"""From messages to a reply: prompts, sampling, speculation and turns."""
