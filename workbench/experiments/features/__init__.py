"""The public calls that train, evaluate and explain sparse dictionaries."""
