"""The public functions, their primitives, and the XLA reference of each."""
