"""The public calls that score the edges between the parts of a model, and test circuits made of them."""
