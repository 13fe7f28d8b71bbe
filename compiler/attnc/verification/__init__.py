"""Comparing a compiled model's logits with an independent reference."""
