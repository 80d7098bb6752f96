"""A model and its hooks behind OpenAI's HTTP interface."""
