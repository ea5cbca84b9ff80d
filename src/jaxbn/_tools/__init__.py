"""Tools for whole linen models."""
