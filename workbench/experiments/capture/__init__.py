"""Capture activations, a window of samples at a time."""
