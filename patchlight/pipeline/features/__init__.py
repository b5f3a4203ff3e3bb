"""Stored features, and what made them."""
