"""The calls that researchers make: each takes a model and texts, and returns labelled arrays."""
