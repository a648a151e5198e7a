"""Layers that have a weight for each expert."""
