"""Hypothesis strategies and checks."""
