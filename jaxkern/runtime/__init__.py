"""Runs a plan as one XLA custom call."""
