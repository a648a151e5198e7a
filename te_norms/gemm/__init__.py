"""Scaled matrix products: one route for each scale layout and device."""
