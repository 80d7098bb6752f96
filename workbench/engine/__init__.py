"""Runs a model's own blocks over just the tokens and layers that an answer depends on."""
