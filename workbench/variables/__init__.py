"""What can be read and edited in a model, and how a part of it is selected."""
