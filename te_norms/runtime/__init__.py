"""Kernel launch, op registration, device capabilities and backend choice."""
