"""Hooks: what they are, when they hold, and how one forward pass runs them."""
