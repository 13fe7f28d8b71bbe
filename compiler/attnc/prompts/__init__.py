"""From a conversation to token ids, as transformers does it, and the same for stock genai."""
