"""Racing genai model folders against each other."""
