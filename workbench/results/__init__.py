"""Labelled arrays, and where they came from."""
