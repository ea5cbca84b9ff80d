"""Merges batch norms into the linear layers next to them, for inference."""
