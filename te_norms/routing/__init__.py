"""Moves the rows of a mixture of experts between token order and expert order."""
