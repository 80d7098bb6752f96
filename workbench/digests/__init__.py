"""Tell whether a tensor, a function or an object is the same as before, in this process or another."""
