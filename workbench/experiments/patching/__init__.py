"""Activation patching and path patching, over a grid of cells."""
