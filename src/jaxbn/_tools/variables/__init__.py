"""Tools that need only a model's variables, and never run it."""
