"""Sparse dictionaries: how one becomes a variable, and the files that it is read from and saved to."""
